"""What SGLang's tree and HiCache keep, on scenes small enough to work out by hand."""

import pytest

from kvsim.spec import Link, Tier
from kvsim_kernels.sim.state import Status
from tests.sglang.scenes import deployment, hits, line, outcome, role, rows

UNLIMITED_STORE = Tier("cluster", 10**12, Link(1e9))


def rounds(sessions, tokens, count, growth=64):
    return [line(session, tokens + turn * growth) for turn in range(count) for session in range(sessions)]


def hit_share(setup, lines, concurrent=False):
    return sum(map(sum, hits(setup, lines, concurrent))) / sum(each["input_length"] for each in lines)


def test_eviction_takes_a_whole_node_for_one_page():
    lines = [line(0, 2048), line(1, 2048), line(0, 2049)]
    assert hits(role(pages=64, chunk_tokens=1024), lines)[-1] == (1024, 0)
    assert hits(role(pages=65, chunk_tokens=1024), lines)[-1] == (2048, 0)


def test_token_pairs_lose_the_page_at_which_prompts_part():
    lines = [line(0, 1024), line(0, 2000)]
    assert hits(role(), lines)[-1] == (1024, 0)
    assert hits(role(lookahead_tokens=1), lines)[-1] == (960, 0)


def test_write_back_adds_an_equal_host_to_the_gpu_and_write_through_does_not():
    lines = rounds(sessions=5, tokens=1024, count=3)
    through, back = (role(pages=64, host=64, policy=policy) for policy in ("write_through", "write_back"))
    assert hit_share(through, lines) == 0
    assert hits(back, lines)[-5:] == [(0, 1088)] * 5


def test_write_back_holds_less_if_loaded_pages_keep_their_host_copy():
    lines = rounds(sessions=6, tokens=1024, count=4)
    newer, older = (
        hit_share(role(pages=64, host=72, policy="write_back", write_back_reclaims_copies=reclaims), lines)
        for reclaims in (True, False)
    )
    assert older < newer - 0.1


def test_selective_write_through_copies_only_what_a_second_request_used():
    lines = [line(0, 1024), line(0, 1536), line(1, 4032), line(0, 2000)]
    assert hits(role(pages=64, host=256, policy="write_through_selective"), lines)[-1] == (0, 1024)
    assert hits(role(pages=64, host=256), lines)[-1] == (0, 1536)


def test_a_load_overlaps_its_prefill_step():
    lines = [
        line(0, 2048),
        line(1, 4032, at_ms=10_000),
        line(0, 2148, at_ms=20_000),
    ]  # once the writes have ended
    for link, expected_s in ((1e9, 1e-3 + 100 * 1e-5), (1e3, 2.048)):
        last = rows(role(pages=64, host=256, link=link), lines, concurrent=True)[-1]
        assert last["host_hit_tokens"] == 2048
        assert last["first_token_ps"] - last["sent_ps"] == pytest.approx(expected_s * 1e12)


def test_a_step_waits_for_the_write_back_of_the_pages_that_it_reuses():
    last = rows(role(pages=64, host=256, link=1e3, policy="write_back"), [line(0, 2048), line(1, 4032)])[-1]
    assert last["first_token_ps"] - last["sent_ps"] == pytest.approx((2.048 + 1e-3 + 4032e-5) * 1e12)


@pytest.mark.parametrize(("host_states", "repeats_that_hit"), [(565, 0), (734, 8)])
def test_host_state_slots_can_run_out_while_its_full_pool_has_room(host_states, repeats_that_hit):
    setup = role(pages=1024, host=40_000, states=(16, host_states), keeps_state_every_chunk=True)
    lines = [line(session, 8448) for session in range(200)] + [line(session, 8500) for session in range(8)]
    repeats = hits(setup, lines)[-8:]
    assert sum(host == 8448 for _, host in repeats) == repeats_that_hit


def test_a_state_at_a_fork_serves_the_next_turn():
    lines = [line(0, 1024 * turn, output=600) for turn in (1, 2, 3)]
    assert hits(role(states=(16, 0)), lines) == [(0, 0), (0, 0), (1024, 0)]
    assert hits(role(states=(16, 0), keeps_state_every_chunk=True), lines) == [(0, 0), (1024, 0), (2048, 0)]


def test_a_hit_falls_back_to_an_earlier_window_or_to_nothing():
    """Long outputs keep each prompt off the leaves, where losing the window would take its full KV too."""
    turns = [line(0, 1024, output=400), line(0, 2048, output=400)]
    repeat = [line(0, 1050)]  # refreshes the earlier window alone
    flush = [line(session, 512, output=2) for session in range(1, 40)]

    def last(lines):
        row = rows(role(window=(128, 40, 0), chunk_tokens=1024), [*lines, line(0, 2100)])[-1]
        return row["gpu_hit_tokens"], row["checkpoint_misses"]

    assert last(turns) == (2048, 0)
    interleaved = [each for other in flush for each in (other, *repeat)]
    assert last(turns + interleaved)[0] == 1024
    hit, stranded = last(turns + flush)
    assert hit == 0 < stranded


def test_keeping_only_the_windows_at_chunk_ends_multiplies_the_hit_rate():
    lines = [each | {"output_length": 2} for each in rounds(sessions=8, tokens=8192, count=12)]
    sparse, dense = (
        hit_share(role(window=(128, 128, 0), frees_window_in_prefill=frees), lines) for frees in (True, False)
    )
    assert sparse > 0.9
    assert dense < 0.1


def test_encoder_replay_resumes_anywhere_and_runs_one_window_again():
    lines = [line(0, 4096, output=2), line(0, 2100)]
    assert hits(role(window=(128, 128, 0)), lines)[-1] == (0, 0)
    last = rows(role(window=(128, 0, 0), encoder_replay=True), lines)[-1]
    assert last["gpu_hit_tokens"] == 2048
    assert last["first_token_ps"] - last["sent_ps"] == pytest.approx((1e-3 + (52 + 128) * 1e-5) * 1e12)


def test_decoder_replay_never_hits_the_last_window_of_a_prompt():
    lines = [line(0, 2048), line(0, 2050)]
    assert hits(role(window=(128, 128, 0), decoder_replay=True), lines)[-1] == (1920, 0)


@pytest.mark.parametrize("extra", [{}, {"window": (128, 64, 256)}, {"states": (8, 64)}], ids=str)
def test_a_store_serves_a_session_that_moves_to_another_rank(extra):
    lines = [line(0, 2048), line(0, 2100, at_ms=1000)]
    setup = role(host=8192, dp=2, uses_store=True, **extra)
    assert hits(setup, lines, concurrent=True)[-1] == (0, 0)
    assert hits(deployment(setup, tiers=(UNLIMITED_STORE,)), lines, concurrent=True)[-1] == (0, 2048)


def test_a_fetch_from_the_store_comes_before_the_prefill():
    setup = deployment(role(host=8192, dp=2, uses_store=True), tiers=(Tier("cluster", 10**9, Link(1e3)),))
    result = outcome(setup, [line(0, 2048), line(0, 2100, at_ms=3000)], concurrent=True)
    assert result.rows["admitted_ps"][1] - result.rows["sent_ps"][1] == pytest.approx(2.048e12)
    assert result.store_read_bytes == 2048


def test_a_host_filled_by_copies_of_the_gpu_limits_hits_from_an_unlimited_store():
    lines = [line(client, 3072 + 64 * turn, 50, 10_000 * turn) for turn in range(9) for client in range(20)]

    def share(ratio):
        serving = role(pages=256, host=round(256 * ratio), uses_store=True)
        return hit_share(deployment(serving, tiers=(UNLIMITED_STORE,)), lines, concurrent=True)

    assert share(1.6) + 0.2 < share(2.0) < share(8.0)
    assert share(8.0) > 0.85


def test_a_request_larger_than_a_pool_is_rejected_and_the_rest_go_on():
    lines = [line(0, 4096, output=2), line(1, 4096), line(2, 100)]
    assert rows(role(pages=64), lines)["status"].tolist() == [Status.OVER_POOL, Status.DONE, Status.DONE]
    statuses = rows(role(window=(1024, 20, 0)), lines)["status"].tolist()
    assert statuses == [Status.OVER_POOL, Status.OVER_POOL, Status.DONE]
