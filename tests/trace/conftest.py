import json
import warnings
from pathlib import Path

import pytest

import kvsim


@pytest.fixture(autouse=True)
def trace_cache(tmp_path_factory, monkeypatch):
    """An empty cache of traces for each test. Compiled kernels stay where they are."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("kvsim.trace.cache.cache_folder", lambda name: folder)
    return folder


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[2] / "traces"


@pytest.fixture
def write(tmp_path):
    """Write bytes, text or a list of records to a file."""

    def write(content, name="trace.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(write):
    """Load a source, or content as for `write`. Its warnings are left to be read from its notes."""

    def load(source, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kvsim.KvsimWarning)
            return kvsim.load_trace(
                write(source) if isinstance(source, list | str | bytes) else source, **options
            )

    return load
