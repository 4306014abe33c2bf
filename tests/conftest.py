import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real traces, engine runs and measurements, which the repository does not hold."""
    folder = Path(os.environ.get("KVSIM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("KVSIM_REQUIRE_TEST_DATA") else pytest.skip
        give_up(f"no test data in {folder}: set KVSIM_TEST_DATA")
    return folder
