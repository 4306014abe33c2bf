import polars as pl
import pytest

from experiments.offload_studies.errors import MEASURED, gains, replay, with_errors
from experiments.offload_studies.studies import STUDIES


def test_every_published_experiment_is_replayed_or_has_a_reason():
    variants = pl.read_csv(MEASURED).select("experiment", "variant").unique().rows()
    assert {name for name, _ in variants} == STUDIES.keys()
    for name, variant in variants:
        assert variant in {*STUDIES[name].variants, *STUDIES[name].left_out}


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


def test_mooncakes_nvme_run_has_the_published_hits_and_gain():
    rows = with_errors(replay("hicache_a100"))
    assert rows.filter(metric="hit_rate")["error"].abs().mean() < 5
    rates = rows.filter(metric="input_throughput")
    dram, disk = (
        rates.row(by_predicate=pl.col("variant") == name, named=True)
        for name in ("dram+mooncake", "dram+mooncake+nvme")
    )
    assert disk["predicted"] / dram["predicted"] == pytest.approx(
        disk["measured"] / dram["measured"], rel=0.2
    )
