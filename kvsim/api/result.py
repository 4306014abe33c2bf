"""What a user gets for one point."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvsim.api.reportable import Reportable
from kvsim.simulation.job import Run
from kvsim.simulation.point import Point
from kvsim.simulation.uncertainty import padding, ranged_metrics
from kvsim.util.terminal import escape_controls

if TYPE_CHECKING:
    import polars as pl

    from kvsim.report.page import Page


class Result(Reportable):
    """One simulated point. `kvsim.run` makes one, and a `Study` holds one for each point.

    Attributes:
        metrics: Every figure and label by name, as `kvsim run --json` prints them.
    """

    def __init__(self, point: Point, runs: Sequence[Run], members: Sequence[Run] = ()) -> None:
        self._point = point
        self._runs = tuple(runs)
        self._members = tuple(member.metrics for member in members)
        self._padding = padding(point.deployed.timing_basis)
        by_kind = {kind: text for run in reversed(runs) for kind, text in run.warnings.items()}
        self.metrics: dict[str, Any] = {
            "scenario": point.name,
            **point.varied,
            **ranged_metrics([run.metrics for run in runs], self._members, self._padding),
            "extra_prefill_avoided": None,
            "throughput_gain": None,
            "throughput_gain_low": None,
            "throughput_gain_high": None,
            "tier_pays": None,
            **point.labels(),
            "ensemble": len(members),
            "warnings": list(dict.fromkeys([*point.warnings, *by_kind.values()])),
        }

    @property
    def table(self) -> "pl.DataFrame":
        """`metrics` as a table of one row."""
        from kvsim.report.export import metrics_frame

        return metrics_frame([self.metrics])

    @cached_property
    def requests(self) -> "pl.DataFrame":
        """The requests behind the figures: those that finished in the measured window, for every seed."""
        return self.all_requests.filter("counted").drop("counted", "status", "warmup")

    @cached_property
    def all_requests(self) -> "pl.DataFrame":
        """Every request that was sent, with those of the warm-up and the rejected and unfinished ones.

        Results keep no rows, so that large sweeps fit in memory. Runs are deterministic, and this repeats them.
        """
        import polars as pl

        from kvsim.simulation.requests import request_table

        return pl.concat(request_table(job, *job.replay()) for job in self._point.jobs)

    @property
    def timeline(self) -> "pl.DataFrame":
        """Pool, queue and link use over time, on the first seed. The measured window starts at time 0."""
        import polars as pl

        return pl.DataFrame(self._runs[0].timeline)

    def _inputs(self) -> Sequence[str]:
        return self._point.scenario.files

    def _question(self) -> object:
        return self._point.question

    def _page(self) -> "Page":
        from kvsim.report.html.study import result_page

        return result_page(self)

    def __str__(self) -> str:
        from kvsim.report.text.console import as_text
        from kvsim.report.text.run import print_result

        return as_text(print_result, self)

    def __repr__(self) -> str:
        from kvsim.util.format import compact, percent

        metrics = self.metrics
        return escape_controls(
            f"<Result {metrics['scenario']} at concurrency {metrics['concurrency']}: "
            f"{percent(metrics['prefill_avoided'])} of prefill avoided, "
            f"{compact(metrics['total_tokens_per_s'])} tokens/s>"
        )
