"""A workload generator that exists only in this file runs from a scenario, as the shipped ones do."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

import kvsim
from kvsim.trace.chains import IdRuns
from kvsim.trace.synthetic import synthetic_trace
from kvsim.util.fields import Count
from kvsim.workload import GENERATORS
from kvsim.workload.base import WorkloadGenerator

PRESET = "minimax-m2.5-h100"
SESSIONS, PAUSE_S = 4, 20
pytestmark = pytest.mark.filterwarnings("ignore:the host tier is written")


@dataclass(frozen=True)
class QuizSettings:
    turns: Count = 3
    question_tokens: Count = 1024


def generate(settings, seed):
    """Each turn repeats its session's questions and adds one."""
    session, turn = np.divmod(np.arange(SESSIONS * settings.turns), settings.turns)
    prompts = IdRuns(np.arange(len(turn) + 1), session * 10**6, (turn + 1) * settings.question_tokens)
    outputs = np.random.default_rng(seed).integers(5, 50, len(turn))
    turns = np.full(SESSIONS, settings.turns)
    return synthetic_trace("quiz", prompts, outputs, start_s=session + PAUSE_S * turn, turns=turns)


@pytest.fixture(autouse=True)
def quiz(monkeypatch):
    monkeypatch.setitem(GENERATORS, "quiz", WorkloadGenerator("quiz", "A toy", QuizSettings, generate))


def test_it_runs_from_a_scenario_file(tmp_path):
    (file := tmp_path / "quiz.toml").write_text(
        f'extends = "{PRESET}"\n[workload]\ntrace = "quiz"\ndriver = "open-loop"\n[workload.quiz]\nturns = 2\n'
    )
    result = kvsim.run(file, ensemble=0)
    assert result.requests["sent_s"].sort().to_list() == [0, 1, 2, 3, 20, 21, 22, 23]
    assert (result.metrics["workload"], result.metrics["prompt_tokens"]) == ("synthetic", SESSIONS * 3 * 1024)
    assert result.metrics["gpu_hit_tokens"] == SESSIONS * 1024


def test_with_a_concurrency_each_turn_waits_for_the_reply_before_it():
    result = kvsim.run(PRESET, trace="quiz", concurrency=1, settings={"workload.duration": "10m"}, ensemble=0)
    assert result.metrics["driver"] == "sessions"
    pause_s = pl.col("sent_s") - (pl.col("sent_s") + pl.col("latency_s")).shift()
    sent = result.requests.sort("sent_s").with_columns(pause_s=pause_s)[3:]  # past the lane's start
    pauses_s = sent.filter(pl.col("prompt_tokens") > 1024)["pause_s"].to_list()
    assert len(pauses_s) > 20 and pauses_s == pytest.approx([PAUSE_S] * len(pauses_s))


def test_its_keys_are_varied_saved_and_checked(tmp_path):
    study = kvsim.sweep(
        PRESET,
        trace="quiz",
        settings={"workload.driver": "open-loop"},
        vary={"workload.quiz.question_tokens": [128, 256]},
        ensemble=0,
        out=tmp_path / "out",
    )
    assert sorted(study.table["mean_input_tokens"]) == [2 * 128, 2 * 256]
    assert kvsim.check(tmp_path / "out").passed


def test_its_keys_are_checked_like_any_other():
    with pytest.raises(kvsim.InputError, match=r"did you mean workload\.quiz\.turns"):
        kvsim.run(PRESET, trace="quiz", settings={"workload.quiz.turn": 2})
    with pytest.warns(kvsim.KvsimWarning, match=r"workload\.quiz\.turns.*workload\.trace is not quiz"):
        kvsim.run(PRESET, trace="fixed", concurrency=1, settings={"workload.quiz.turns": 2}, ensemble=0)
