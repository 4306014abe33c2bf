"""A run that outgrows its first tables gives the same figures, and one past a limit is refused."""

import pytest

import kvsim
from kvsim.simulation.room import Room
from kvsim.util import limits

PRESET = "minimax-m2.5-h100"
BURST = {"workload.driver": "open-loop"}


@pytest.fixture
def burst(tmp_path):
    (path := tmp_path / "burst.csv").write_text("time_s,isl,osl\n" + "0,9,1\n" * 6000)
    return path


@pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")
def test_small_first_tables_change_nothing(monkeypatch, burst):
    def run():
        return kvsim.run(PRESET, trace=burst, settings=BURST, ensemble=0).metrics

    usual = run()
    monkeypatch.setattr(Room, "first", lambda load, ranks: Room(8, 8))
    assert run() == usual and usual["requests"] == 6000


@pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")
@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_REQUESTS_IN_FLIGHT", "requests in flight"), ("MAX_RUN_REQUESTS", "a run may send")],
)
def test_a_run_past_a_limit_is_refused(monkeypatch, burst, limit, message):
    monkeypatch.setattr(limits, limit, 5000)
    monkeypatch.setattr("kvsim.simulation.room._MOST_FIRST_ROWS", 500)
    with pytest.raises(kvsim.InputError, match=message):
        kvsim.run(PRESET, trace=burst, settings=BURST, ensemble=0)
