import polars as pl
import pytest

from experiments.offload_studies.errors import MEASURED, gains, replay, with_errors
from experiments.offload_studies.studies import STUDIES


def test_every_published_experiment_is_replayed_and_only_disks_go_without_a_reason():
    variants = pl.read_csv(MEASURED).select("experiment", "variant").unique().rows()
    assert {name for name, _ in variants} == STUDIES.keys()
    for name, variant in variants:
        has_disk = any(word in variant for word in ("storage", "lustre", "nvme"))
        assert has_disk != (variant in {*STUDIES[name].variants, *STUDIES[name].left_out})


def test_a_gain_is_above_one_whether_it_is_in_a_rate_or_in_a_time():
    rows = pl.DataFrame(
        {"variant": ["gpu", "dram"], "load": "all", "measured": [2.0, 8.0], "predicted": [2.0, 6.0]}
    )
    in_rate = gains(rows.with_columns(metric=pl.lit("throughput")))
    in_time = gains(rows.with_columns(metric=pl.lit("duration"), variant=pl.col("variant").reverse()))
    assert in_rate.select("measured", "predicted", "error").rows() == [(4, 3, -25)]
    assert in_time.select("measured", "predicted", "error").rows() == [(4, 3, pytest.approx(-25))]


def test_hicaches_hit_rates_are_close_to_the_published_ones():
    errors = with_errors(replay("hicache_h800")).filter(metric="hit_rate")["error"]
    assert len(errors) == 27 and errors.abs().mean() < 3
