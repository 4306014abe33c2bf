"""Small deployments and configs, each after a public report, with the value that the real engine gives."""

import json
import tomllib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "fixtures" / "cases"
CASES = json.loads((FOLDER / "deployments.json").read_text())


def look_up(value, path):
    for step in path.split("/"):
        if isinstance(value, list):
            value = next(item for at, item in enumerate(value) if step in (str(at), item.get("label")))
        else:
            value = value[step]
    return value


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_a_reported_case_gives_the_engines_value(cli, case, monkeypatch, tmp_path):
    monkeypatch.chdir(FOLDER)
    expect, is_import = case["expect"], case["command"][0] == "import"
    ran = cli(*(word.replace("{file}", case["file"]) for word in case["command"]))
    printed = (tomllib.loads if is_import else json.loads)(ran.out)
    if is_import:
        (tmp_path / "imported.toml").write_text(ran.out)
        printed["show"] = json.loads(cli("show", tmp_path / "imported.toml", "--json").out)
    assert all(word in ran.err for word in expect.get("warns", ()))
    for path, wanted in expect.get("values", {}).items():
        found = look_up(printed, path)
        if isinstance(wanted, float):
            assert float(str(found).split()[0]) == pytest.approx(wanted, rel=expect["tolerance"])
        else:
            assert found == wanted
