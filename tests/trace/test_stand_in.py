"""The stand-in against the corpus's published figures, measured as replay sees it: after stream splitting."""

import csv

import numpy as np
import pytest

import kvsim
from experiments.stand_in_draws import distinct_runs
from experiments.stand_in_replay import offered_load, replayable_points
from experiments.stand_in_shape import PUBLISHED, shape
from kvsim.trace.sessions import session_of_requests
from kvsim.workload.agentx import stand_in
from kvsim.workload.agentx.session_stats import corpus_stats, read_table
from kvsim.workload.replay.prompts import replayed_hit_blocks
from kvsim.workload.replay.streams import split_streams


@pytest.fixture(scope="module", params=[42, 7])
def trace(request):
    return stand_in("agentx", request.param)


@pytest.fixture(scope="module")
def short():
    return kvsim.load_trace("agentx-256k")


def published(column):
    return np.array([float(row[column]) for row in read_table("sessions.csv")])


def by_session(trace, values):
    return np.split(values, trace._sessions.first_request[1:-1])


def new_blocks(trace):
    return trace._requests.listed_blocks - replayed_hit_blocks(trace)


def share_within(drawn, wanted, relative, absolute=0):
    return np.isclose(drawn, wanted, rtol=relative, atol=absolute).mean()


def test_follows_the_corpus(trace):
    assert (len(trace), len(trace._sessions.id), (trace._requests.group >= 0).sum()) == (98_827, 393, 42_029)
    figures = shape(trace)
    for start, tolerance in {
        "mean": 0.005,
        "infinite-cache hit": 0.0005,
        "streams": 0.01,
        "background": 0.05,
        "input": 0.03,
        "output": 0.1,
        "new tokens": 0.2,
        "gap": 0.2,
    }.items():
        drawn = {name: figure for name, figure in figures.items() if name.startswith(start)}
        assert drawn
        assert drawn == pytest.approx({name: PUBLISHED[name] for name in drawn}, rel=tolerance)


def test_each_session_has_its_counts_exactly(trace):
    requests, session = trace._requests, session_of_requests(trace)
    for column, drawn in {
        "requests": np.bincount(session),
        "in_subagents": np.bincount(session, requests.group >= 0),
        "subagent_groups": np.bincount(trace._groups.session, minlength=393),
        "output_tokens": np.bincount(session, requests.output_tokens),
        "peak_input": [tokens.max() for tokens in by_session(trace, requests.input_tokens)],
    }.items():
        assert np.array_equal(drawn, published(column)), column


def test_nearly_every_session_has_its_sizes(trace):
    requests, session = trace._requests, session_of_requests(trace)
    assert share_within(np.bincount(session, requests.input_tokens), published("input_tokens"), 0.02) > 0.95
    assert share_within(np.bincount(session, new_blocks(trace)), published("distinct_blocks"), 0.05) > 0.9
    for edge in (32, 64, 128, 256, 512):
        reaching = np.bincount(session, requests.input_tokens + requests.output_tokens >= edge * 1024)
        assert share_within(reaching, published(f"ctx_ge_{edge}k"), 0.05, 1) > 0.9


def test_nearly_every_session_has_its_times(trace):
    requests = trace._requests
    span_s = [ends.max() for ends in by_session(trace, requests.start_s + requests.api_time_s)]
    assert span_s == pytest.approx(published("span_s"), rel=0.02)
    gaps_s = [np.diff(np.sort(starts)) for starts in by_session(trace, requests.start_s)]
    paused = [(gaps > 60).mean() for gaps in gaps_s]
    assert share_within(paused, published("frac_arrival_gaps_gt_60s"), 0, 0.02) > 0.85
    for percent in (50, 95):
        drawn_s = [np.percentile(gaps, percent) for gaps in gaps_s]
        assert share_within(drawn_s, published(f"arrival_gap_p{percent}_s"), 0.3) > 0.7


def test_replay_splits_it_into_the_published_streams(trace):
    streams = split_streams(trace)
    assert len(streams.request) == len(trace)
    assert share_within(np.bincount(streams.session), published("streams"), 0) > 0.9
    root = np.searchsorted(streams.session, np.arange(393))
    assert share_within(np.diff(streams.first_turn)[root], published("root_stream_requests"), 0) > 0.95


def test_known_groups_keep_their_times_and_sizes(trace):
    known = read_table("subagents_first27.csv")
    sizes = np.bincount(trace._requests.group + 1)[1 : len(known) + 1]
    assert sorted(sizes) == sorted(int(row["requests"]) for row in known)
    spawn_s = [float(row["spawn_s"]) for row in known]
    assert share_within(trace._groups.start_s[: len(known)], spawn_s, 0.02, 15) > 0.9


def test_the_256k_variant_matches_the_real_one(short):
    requests = short._requests
    assert short.stand_in
    assert (requests.input_tokens + requests.output_tokens).max() <= 256_000
    assert len(short) == pytest.approx(68_266, rel=0.02)
    assert requests.input_tokens.mean() == pytest.approx(100_947, rel=0.02)
    assert requests.output_tokens.mean() == pytest.approx(860, rel=0.05)
    assert (requests.group >= 0).mean() == pytest.approx(0.58, abs=0.02)
    assert len(split_streams(short).session) == pytest.approx(9_602, rel=0.02)


def test_lanes_start_at_the_turn_at_which_the_real_ones_did(short):
    streams, start_s, misses = split_streams(short), short._requests.start_s, []
    for lane, row in enumerate(read_table("lanes_seed42.csv")):
        times_s, root = by_session(short, start_s)[lane], streams.first_stream[lane]
        instant_s = times_s.min() + (0.25 + 0.5 * float(row["u_seed42"])) * np.ptp(times_s)
        root_s = start_s[streams.request[streams.stream == root]]
        turns = int(row["root_turns_256k"])
        misses.append(np.mean(root_s < instant_s) - (int(row["root_next_turn_256k"]) or turns) / turns)
    assert np.median(np.abs(misses)) < 0.04
    assert abs(np.mean(misses)) < 0.05


def test_only_chosen_draws_offer_the_load_of_real_runs(trace, request):
    """It fails if the generator has changed, and `experiments.stand_in_draws` has not run since."""
    runs = [
        point
        for point in distinct_runs(replayable_points())
        if point.setup.columns["corpus"] == "agentx"
        and 16 <= point.lanes <= 128
        and point.measured["mean_latency_s"] < 20
    ]
    loads = [(offered_load(trace, point), point.measured) for point in runs]
    figures = ("requests", "mean_input_tokens", "mean_output_tokens")
    error = np.median([abs(offered[name] / real[name] - 1) for offered, real in loads for name in figures])
    assert (error < 0.04) == (request.node.callspec.params["trace"] == 42), error


def test_the_seed_decides_the_draw(short):
    assert stand_in("agentx-256k", 42).fingerprint == short.fingerprint
    assert stand_in("agentx-256k", 43).fingerprint != short.fingerprint


def test_lanes_have_the_real_session_ids(data):
    with (data / "agentx/lanes_seed42.csv").open() as file:
        assert [stats.id for stats in corpus_stats()[:32]] == [
            row["trace_id"] for row in csv.DictReader(file)
        ]
