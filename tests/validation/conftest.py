import csv
import io

import pytest

from kvsim.validation.points.read import SHIPPED, SHIPPED_PATHS


@pytest.fixture(scope="session")
def shipped_rows():
    with SHIPPED_PATHS[SHIPPED].open(encoding="utf-8", newline="") as file:
        return {row["id"]: row for row in csv.DictReader(file)}


@pytest.fixture
def write_points(tmp_path):
    """Writes rows, given as dicts, to a CSV and returns its path."""

    def write(*rows, name="points.csv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        (tmp_path / name).write_text(text.getvalue(), encoding="utf-8")
        return tmp_path / name

    return write
