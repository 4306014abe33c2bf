import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from kvsim.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"  # the tests of the Hub start a server of their own


@pytest.fixture(scope="session")
def data():
    """The folder of real traces, engine runs and measurements, which the repository does not hold."""
    folder = Path(os.environ.get("KVSIM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("KVSIM_REQUIRE_TEST_DATA") else pytest.skip
        give_up(f"no test data in {folder}: set KVSIM_TEST_DATA")
    return folder


@pytest.fixture
def cli(capsys):
    """Run `kvsim` in this process: `cli("run", ...)` has `.code`, `.out` and `.err`."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture(scope="module")
def without_block_numbers():
    """See `EagerHost.follows_block_numbers`."""
    from tests.reference.host import EagerHost

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EagerHost, "follows_block_numbers", False)
        yield
