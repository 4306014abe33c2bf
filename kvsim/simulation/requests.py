"""The per-request table."""

import polars as pl

from kvsim.simulation.job import Job
from kvsim.simulation.metrics import CAUSES
from kvsim.simulation.sample import is_counted
from kvsim.simulation.simulate import Outcome
from kvsim.workload.replay.load import Load
from kvsim_kernels.sim.state import PS_PER_S, Status

_STATUSES = pl.Series([status.name.lower().replace("_", "-") for status in Status])


def request_table(job: Job, outcome: Outcome, load: Load) -> pl.DataFrame:
    rows, sessions = outcome.rows, job.trace._sessions
    raw = pl.DataFrame({name: rows[name] for name in rows.dtype.names or ()}).cast({pl.Int32: pl.Int64})
    column, source = pl.col, rows["source"]
    done = column("status") == int(Status.DONE)

    def if_done(value: pl.Expr) -> pl.Expr:
        return pl.when(done).then(value)

    def between(start: str, end: str) -> pl.Expr:
        return if_done((column(end) - column(start)) / PS_PER_S)

    session = pl.Series(sessions.id).gather(load.session[source]) if sessions else pl.lit(None, pl.String)
    return raw.select(
        pl.lit(job.spec.seed, pl.Int64).alias("seed"),
        session.alias("session"),
        pl.Series("stream", load.stream[source]),
        column("source").alias("trace_index"),
        "lane",
        "play",
        "rank",
        "warmup",
        _STATUSES.gather(rows["status"]).alias("status"),
        pl.Series("counted", is_counted(rows)),
        (column("sent_ps") / PS_PER_S - outcome.window_s[0]).alias("sent_s"),
        between("sent_ps", "admitted_ps").alias("queue_s"),
        if_done(column("load_wait_ps") / PS_PER_S).alias("load_wait_s"),
        between("sent_ps", "first_token_ps").alias("ttft_s"),
        pl.when(column("output_tokens") > 1)
        .then(between("first_token_ps", "finish_ps") / (column("output_tokens") - 1))
        .alias("itl_s"),
        between("sent_ps", "finish_ps").alias("latency_s"),
        "prompt_tokens",
        "output_tokens",
        if_done(column("gpu_hit_tokens")),
        if_done(column("host_hit_tokens")),
        if_done(column("disk_hit_tokens")),
        if_done(column("prompt_tokens") - column("gpu_hit_tokens") - column("host_hit_tokens")).alias(
            "computed_tokens"
        ),
        *(if_done(column(cause.field)).alias(cause.metric) for cause in CAUSES),
        "recomputed_tokens",
        "preemptions",
    )
