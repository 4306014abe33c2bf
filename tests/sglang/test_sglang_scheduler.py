"""When SGLang prefills and decodes. A step takes 1 ms, a prefill token 0.01 ms and a decode 0.1 ms."""

import pytest

from kvsim.spec import Link
from tests.sglang.scenes import deployment, line, outcome, role, rows


def times_ms(setup, lines, column="first_token_ps"):
    return (rows(setup, lines, concurrent=True)[column] / 1e9).tolist()


def first_token_order(setup, lines):
    times = times_ms(setup, lines)
    return sorted(range(len(lines)), key=times.__getitem__)


def test_prefill_stalls_every_decode():
    lines = [line(0, 100, output=11), line(1, 8000, at_ms=3)]
    assert times_ms(role(), lines, "finish_ps")[0] == pytest.approx(2 + 10 * 1.1 + 2 + 80)


def test_the_interval_puts_decode_steps_before_each_chunk():
    lines = [line(0, 100, output=100), line(1, 8000, at_ms=1)]
    assert times_ms(role(prefill_interval=10), lines)[1] == pytest.approx(2 + 2 * 10 * 1.1 + 2 + 80)


def test_the_interval_lapses_when_nothing_decodes():
    assert times_ms(role(prefill_interval=10), [line(0, 8000)]) == [pytest.approx(82)]


@pytest.mark.parametrize(
    ("queue", "order"),
    [("fcfs", [0, 1, 2, 3]), ("lpm", [0, 2, 1, 3]), ("shortest-prefill-first", [0, 3, 2, 1])],
)
def test_queue_policies(queue, order):
    lines = [line(0, 1024), line(1, 3000, at_ms=1), line(0, 2048, at_ms=2), line(2, 500, at_ms=3)]
    assert first_token_order(role(queue=queue, max_running=1), lines) == order


def test_a_long_prompt_gives_way_to_a_short_one_only_under_shortest_prefill_first():
    lines = [line(0, 20_000), line(1, 500, at_ms=1)]
    assert times_ms(role(queue="shortest-prefill-first"), lines)[1] < 2 * 42
    assert times_ms(role(), lines)[1] > 200


def test_a_cold_request_goes_behind_others_to_hit_what_its_double_computes():
    lines = [line(0, 1000), line(0, 1001), line(1, 1002)]
    assert first_token_order(role(queue="lpm", max_running=1), [line(2, 64), *lines]) == [0, 1, 2, 3]
    assert first_token_order(role(queue="lpm", chunk_tokens=2048), lines) == [0, 2, 1]


def test_a_waiting_request_keeps_its_prefix_fresh_in_every_32nd_pass():
    """The one at the front gets its hit; this is about the request behind it. A full batch makes no pass."""

    def hit(earlier_passes, refreshes):
        short = [line(4, 8, at_ms=2 * number) for number in range(earlier_passes - 3)]
        warm = [line(0, 1024, at_ms=100), line(1, 1024, at_ms=120), line(2, 64, output=100, at_ms=140)]
        lines = [*short, *warm, line(3, 2048, at_ms=141), line(0, 1100, at_ms=142)]
        return rows(role(pages=56, max_running=1, refreshes_waiting=refreshes), lines, True)[
            "gpu_hit_tokens"
        ][-1]

    assert (hit(32, True), hit(31, True), hit(32, False)) == (1024, 0, 0)


def test_outputs_beyond_the_reserve_retract_the_request_with_the_least():
    lines = [line(0, 640, output=9000), line(1, 640, output=9000, at_ms=50)]
    clipped = rows(role(pages=200, reserves_whole_output=False), lines, concurrent=True)
    assert clipped["preemptions"].tolist() == [0, 1]
    assert clipped["recomputed_tokens"][1] > 4096
    whole = rows(role(pages=200), lines, concurrent=True)
    assert whole["preemptions"].tolist() == [0, 0]
    assert whole["admitted_ps"][1] == whole["finish_ps"][0]


def test_accepted_drafts_shorten_a_decode():
    setup = deployment(role(), draft_tokens=3, acceptance_length=2.5)
    assert times_ms(setup, [line(0, 100, output=101)], "finish_ps") == [pytest.approx(2 + 40 * 1.1)]


@pytest.mark.parametrize(("drafts", "decode_steps"), [(0, 9), (1, 10)])
def test_a_rank_decodes_through_the_prefill_of_another_unless_it_drafts(drafts, decode_steps):
    setup = deployment(role(dp=2), draft_tokens=drafts)
    lines = [line(0, 100, output=11), line(1, 4000, at_ms=3)]
    assert times_ms(setup, lines, "finish_ps")[0] == pytest.approx(2 + 41 + decode_steps * 1.1)


def test_the_delayer_waits_for_other_ranks_but_not_for_ever():
    lines = [line(0, 100, output=100), line(1, 1000, at_ms=1)]
    delaying = {"dp": 2, "prefill_delayer": True}
    assert times_ms(role(**delaying), lines)[1] == pytest.approx(2 + 29 * 1.1 + 11)
    assert times_ms(role(**delaying, delayer_low_watermark=0.5), lines)[1] == pytest.approx(2 + 11)
    joined = times_ms(role(**delaying), [*lines, line(2, 1000, at_ms=7)])
    assert joined[1] == joined[2] == pytest.approx(2 + 5 * 1.1 + 11)


@pytest.mark.parametrize(("caches", "second_turn_bytes"), [(False, 2112 + 192), (True, 64 + 64)])
def test_a_decoder_receives_what_it_lacks_and_only_the_last_window(caches, second_turn_bytes):
    prefill, decode = (role(window=(128, 128, 0), prefix_caching=each) for each in (True, caches))
    result = outcome(
        deployment(prefill, decode=decode, transfer=Link(1e6)), [line(0, 2048, 5), line(0, 2100, 5)]
    )
    assert result.rows["gpu_hit_tokens"].tolist() == [0, 2048]
    assert result.transferred_bytes == 2048 + 128 + second_turn_bytes


def test_prefill_waits_until_the_decoder_has_room():
    setup = deployment(role(), decode=role(pages=50, prefix_caching=False), transfer=Link(1e9))
    result = rows(setup, [line(0, 2048, output=50), line(1, 2048, output=50)], concurrent=True)
    assert result["admitted_ps"][1] == result["finish_ps"][0]


def test_a_long_output_costs_events_by_its_pages_not_by_its_steps():
    assert outcome(role(window=(128, 64, 0), page=256), [line(0, 1000, output=25_600)]).events < 250
