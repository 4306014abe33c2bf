"""The pages of one point and of a sweep."""

from collections import Counter
from collections.abc import Mapping, Sequence

from kvsim.report.html.facts import facts_of
from kvsim.report.page import Chart, Label, Page, Section, Text, transcript
from kvsim.report.series import Row, Series, group_series, origin_of
from kvsim.report.text.columns import Column, load_columns, metric_column
from kvsim.report.text.notes import basis_notes, price_notes
from kvsim.report.text.run import print_result
from kvsim.report.text.sweep import print_study
from kvsim.simulation.metrics import CAUSES
from kvsim.simulation.point import Point
from kvsim.simulation.uncertainty import COVERAGE
from kvsim.studies.advice import cause_advice
from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import THROUGHPUT, baselines, change, is_overloaded, may_be_better
from kvsim.studies.grid import tier_name
from kvsim.studies.levels import DISK, DRAM, levels_text
from kvsim.studies.loads import load_of, loads_of
from kvsim.studies.prices import Prices
from kvsim.studies.sweep import StudyRecord
from kvsim.util.format import counted, percent

_VALID = "a valid point"
_SOURCES = "A prompt token is found on the GPU, in DRAM or on disk, or computed. The colours say why it was computed."
_RANGES = f" Ranges are where {COVERAGE:.0%} of real runs are expected to fall."


def result_page(result: PointResult) -> Page:
    rows = [result.metrics]
    title, *blocks = transcript(print_result, result, without=basis_notes(rows))
    assert isinstance(title, Text)
    return Page(
        "run",
        title.text,
        basis_labels(rows),
        warnings=result.metrics["warnings"],
        charts=[_sources_chart(group_series(rows, ()), rows), _timeline_chart([result])],
        sections=[Section("Result", blocks)],
        notes=basis_notes(rows),
        facts=facts_of([result.point]),
    )


def study_page(study: StudyRecord, command: str) -> Page:
    rows, verdict = study.rows, study.verdict.splitlines()
    series, origin, notes = group_series(rows, study.varied_keys), origin_of(rows), basis_notes(rows)
    loaded = [[load for load in loads_of(each.valid) if load.amount] for each in series]
    has_line = max(map(len, loaded)) > 1 and len({load.kind for loads in loaded for load in loads}) == 1
    ranges = _RANGES * any(row["ensemble"] for row in rows)
    has_speeds = any(row["valid"] and row["p90_interactivity"] for row in rows)
    charts = [
        _gain_chart(study),
        _sources_chart(series, rows),
        Chart(
            "load",
            f"Throughput counts cached input. TTFT is the wait for the first token.{ranges}",
            (series, origin),
            None if has_line else "valid points at two or more concurrencies, or else rates",
        ),
        Chart(
            "interactivity",
            f"Up and to the right is better. Interactivity is 1 over the time between output tokens.{ranges}",
            (series, origin),
            None if has_speeds else f"{_VALID} with replies of more than one token",
        ),
        _timeline_chart(_busiest(study.results)),
    ]
    points = [result.point for result in study.results]
    elsewhere = [origin.subject, *verdict, *notes, *price_notes(study.prices, points)]
    sections = [Section("Points", transcript(print_study, study, without=elsewhere))]
    if any(each.valid for each in series):
        sections.append(_causes(study, series))
    labels = [*basis_labels(rows), *_point_labels(rows)]
    warnings = [*(note for result in study.results for note in result.point.warnings), *study.warnings]
    sections += prices_section(study.prices, points)
    warnings = list(dict.fromkeys(warnings))
    return Page(
        "sweep", origin.subject, labels, verdict, warnings, charts, sections, notes, facts_of(points), command
    )


def prices_section(prices: Prices, points: Sequence[Point]) -> list[Section]:
    columns = zip(("what", "$ per hour", "basis"), zip(*prices.basis(points), strict=True), strict=False)
    table = [Column(header, cells, is_label=True) for header, cells in columns]
    return [Section("Prices", [table], is_detail=True)] if table else []


def basis_labels(rows: Sequence[Row]) -> list[Label]:
    return [
        Label(f"{basis} {key}", is_caveat=basis != best)
        for key, best in (("workload", "real"), ("timing", "calibrated"))
        for basis in dict.fromkeys(row.get(key) for row in rows)
        if basis
    ]


def _state(row: Row) -> str | None:
    if not row["valid"]:
        return "failed" if row["error"] else "not valid"
    return "overloaded" if is_overloaded(row) else "near the cliff" if row["near_cliff"] else None


def _point_labels(rows: Sequence[Row]) -> list[Label]:
    states = Counter(filter(None, map(_state, rows)))
    total = Label(counted(len(rows), "point"))
    return [total, *(Label(f"{points:,} {state}", is_caveat=True) for state, points in states.items())]


def _sources_chart(series: Sequence[Series], rows: Sequence[Row]) -> Chart:
    needs = None if any(each.valid for each in series) else _VALID
    return Chart("token_sources", _SOURCES, (series, origin_of(rows)), needs)


def _gain_chart(study: StudyRecord) -> Chart:
    without, results = baselines(study.results), iter(study.results)
    rows = [row if row["error"] else _with_change(next(results), without) for row in study.rows]
    series = group_series(rows, study.varied_keys)
    setups = {each.setup for each in series if any("change" in row for row in each.rows)}
    tiers = [each for each in series if each.setup in setups and _is_tier(each)]
    lacks = " or ".join(dict.fromkeys(row["gain_against"] for row in rows if "change" in row)) or "no tier"
    return Chart(
        "gain",
        f"Each cell gives the throughput as a multiple of the same point's with {lacks}. Below it, where there is "
        "room, are its range and the extra share of the prompt tokens that was not computed.",
        (tiers, origin_of(rows)),
        None if setups else "valid points with and without a tier, as from --vary host.size=0,1.5TB",
    )


def _with_change(result: PointResult, without: Mapping[PointResult, PointResult]) -> Row:
    row = result.metrics | {"error": None}
    if row["tier_pays"] is None:
        return row
    baseline = without[result]
    # A ratio is as unsteady as the less steady of its two runs.
    near_cliff = row["near_cliff"] or baseline.metrics["near_cliff"]
    caveats = {
        "near_cliff": near_cliff,
        "overloaded": is_overloaded(row),
        "may_pay": may_be_better(result, baseline),
    }
    return row | {"change": change(result, baseline, THROUGHPUT), **caveats}


def _is_tier(series: Series) -> bool:
    """Whether it has a row in the map: it is no baseline, though its points may have failed."""
    if any("change" in row for row in series.rows):
        return True
    if all(row["error"] for row in series.rows):
        return any(series.rows[0].get(key) for key in ("host.size", "disk.size"))
    is_baseline = any(row["valid"] and row["throughput_gain"] == 1 for row in series.rows)
    return bool(series.host_bytes or series.disk_bytes) and not is_baseline


def _busiest(results: Sequence[PointResult]) -> list[PointResult]:
    """The valid point with the greatest load and the largest tiers, after its baseline."""
    valid = [result for result in results if result.metrics["valid"]]
    if not valid:
        return []
    chosen = max(valid, key=lambda result: (load_of(result.metrics), DRAM.order(result), DISK.order(result)))
    return list(dict.fromkeys([baselines(valid).get(chosen, chosen), chosen]))


def _timeline_chart(results: Sequence[PointResult]) -> Chart:
    has_disk = any(map(DISK.is_in, results))
    timelines = [
        (
            levels_text(result) if has_disk else tier_name(result.metrics["host_bytes"]),
            result.runs[0].timeline,
        )
        for result in results
    ]
    rows = [result.metrics for result in results]
    subject = ""
    if results:
        point = results[-1].point
        (series,) = group_series(rows[-1:], tuple(point.varied))
        subject = " ".join(filter(None, (point.name, series.setup, "at", str(load_of(rows[-1])))))
    has_samples = results and all(len(timeline["time_s"]) > 1 for _, timeline in timelines)
    return Chart(
        "timeline",
        "Pool use is the mean over the ranks that prefill, and traffic is the sum over all GPUs. The run is that of "
        "the first seed.",
        (timelines, origin_of(rows, subject)),
        None if has_samples else f"{_VALID} that runs long enough to be sampled twice",
    )


def _causes(study: StudyRecord, series: Sequence[Series]) -> Section:
    names, rows = zip(*((each.name, row) for each in series for row in each.valid), strict=True)
    found = [cause for cause in CAUSES if any(row[cause.metric] for row in rows)]
    columns = [Column("set-up", names, is_label=True)] if len(series) > 1 else []
    columns += [
        *load_columns(rows, "sessions"),
        metric_column(rows, "computed", "prefill_avoided", lambda avoided: percent(1 - avoided)),
        *(
            Column(cause.label, [percent(row[cause.metric] / row["prompt_tokens"]) for row in rows])
            for cause in found
        ),
    ]
    advices = [
        dict.fromkeys(cause_advice(cause, result) for result in study.results if result.metrics[cause.metric])
        for cause in found
    ]
    knobs = [
        Column("cause", [cause.label for cause in found], is_label=True),
        Column("what to turn", ["; ".join(each) for each in advices], is_label=True),
    ]
    note = Text(
        "For the valid points, as shares of all prompt tokens. The causes add up to the computed share.",
        "dim",
    )
    return Section("Why tokens were computed", [note, columns, knobs], is_detail=True)
