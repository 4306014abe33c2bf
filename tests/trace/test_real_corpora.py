"""`kvsim trace stats` against figures counted independently on the public corpora."""

import json

import pytest

# fmt: off
FIGURES = {
    "kv-cache-tester.tar.xz": {
        "block_size": 64, "sessions": 710, "requests": 49_334, "subagent_requests": 676, "subagent_groups": 63,
        "sessions_with_subagents": 17, "listed_blocks": 94_310_647, "distinct_blocks": 3_450_959,
        "infinite_cache_hit": "0.9634", "mean_capped_gap_s": "37.7",
        "input_tokens": "103659 233633 498519 122379 894371", "output_tokens": "216 898 3686 440 -",
        "new_tokens": "727 4804 94290 4509 -", "gap_s": "9.6 118 2123 - -", "think_time_s": "10 162 3014 - -",
        "requests_per_session": "45.5 157 - - 561", "id_runs": "- - - 3.35 40",
    },
    "vng-minimax.tar.xz": {
        "block_size": 64, "sessions": 222, "requests": 16_872, "subagent_requests": 0,
        "listed_blocks": 20_301_472, "distinct_blocks": 1_822_060, "infinite_cache_hit": "0.9102",
        "mean_capped_gap_s": "21.7", "input_tokens": "73259 136219 161470 76977 172658",
        "output_tokens": "150 605 2701 310 -", "new_tokens": "309 15731 119457 6881 -",
        "gap_s": "1.08 56 756 - 244938", "think_time_s": "0.97 54 740 - -",
        "requests_per_session": "34 194 - - 628", "id_runs": "- - - 1.26 10",
    },
    "vng-glm52.tar.xz": {
        "block_size": 64, "sessions": 13, "requests": 461, "subagent_requests": 31, "subagent_groups": 3,
        "listed_blocks": 409_186, "distinct_blocks": 146_615, "infinite_cache_hit": "0.6417",
        "mean_capped_gap_s": "30.8", "input_tokens": "52936 115230 151223 56835 347705",
        "output_tokens": "316 2112 6613 818 -", "new_tokens": "1473 63763 150346 - -", "gap_s": "8.0 75 380 - -",
        "think_time_s": "8.0 75 380 - -", "requests_per_session": "21 89 - - 110", "id_runs": "- - - 1.77 6",
    },
    "mooncake-conversation.jsonl.xz": {
        "block_size": 512, "sessions": None, "requests": 12_031, "listed_blocks": 288_500,
        "distinct_blocks": 182_790, "infinite_cache_hit": "0.3664", "input_tokens": "6909 27367 85400 - 126195",
        "output_tokens": "350 597 1119 - -", "new_tokens": "2470 19012 71888 - -", "id_runs": "- - - 2.78 -",
    },
    "mooncake-synthetic.jsonl.xz": {
        "block_size": 512, "sessions": None, "requests": 3_993, "listed_blocks": 121_877,
        "distinct_blocks": 43_924, "infinite_cache_hit": "0.6396", "input_tokens": "11587 38611 66456 - 191378",
        "output_tokens": "69 389 768 - -", "new_tokens": "374 19176 49769 - -", "id_runs": "- - - 1.43 -",
    },
    "agentx-sample.jsonl.gz": {"block_size": 64, "sessions": 3, "requests": 144},
}
# fmt: on


def as_printed(figure):
    """Equal to anything that rounds to these digits."""
    return pytest.approx(float(figure), abs=0.5001 * 10 ** -len(figure.partition(".")[2]))


@pytest.mark.parametrize("name", FIGURES)
def test_published_figures(cli, data, name):
    done = cli("trace", "stats", data / "traces" / name, "--json")
    assert done.code == 0 and "block size" not in done.err
    stats = json.loads(done.out)
    for key, figures in FIGURES[name].items():
        if isinstance(figures, str):
            found = stats[key].values() if isinstance(stats[key], dict) else [stats[key]]
            for value, figure in zip(found, figures.split(), strict=True):
                assert figure == "-" or value == as_printed(figure), key
        else:
            assert stats[key] == figures, key
