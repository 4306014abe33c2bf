"""The page of a plan."""

from kvsim.report.html.study import basis_labels
from kvsim.report.page import Chart, Page, Section, transcript
from kvsim.report.series import Row, origin_of
from kvsim.report.text.notes import basis_notes
from kvsim.report.text.plan import advised_concurrency, print_plan
from kvsim.studies.evaluate import PointResult
from kvsim.studies.planner.plan import PlanRecord
from kvsim.studies.planner.setup_search import SearchRecord


def plan_page(plan: PlanRecord) -> Page:
    verdict, searches, costs = plan.verdict.splitlines(), [], []
    for search, row in zip(plan.searches, plan.rows, strict=True):
        answer = row | {"concurrency": advised_concurrency(row)}
        if probes := _probes(search):
            searches.append((search.name, probes, _with_waits(answer)))
        if answer.get("dollars_per_million_tokens"):
            costs.append((search.name, answer))
    rows = [*plan.rows, *(row for _, probes, _ in searches for row in probes)]
    notes = basis_notes(plan.rows)
    charts = [
        Chart(
            "search",
            "Each mark is a point that the search ran. Those in the shaded part miss the target. TTFT counts the "
            "waits of unfinished requests where that makes it longer.",
            (searches, plan.targets, origin_of(rows, str(plan.targets))),
            None if searches else "a valid point at a concurrency",
        ),
        Chart(
            "cost",
            "Each set-up runs at the sessions to plan for. Tokens include cached input.",
            (costs, origin_of(rows, str(plan.targets))),
            None if len(costs) > 1 else "two or more set-ups that meet the targets and have a price",
        ),
    ]
    return Page(
        "plan",
        origin_of(rows).subject,
        basis_labels(rows),
        verdict,
        plan.warnings,
        charts,
        [Section("Answers", transcript(print_plan, plan, without=[*verdict, *notes]))],
        notes,
    )


def _probes(search: SearchRecord) -> list[Row]:
    trials, probes = "perturbed runs" if search.ensemble else "fresh seeds", []
    for (concurrency, size, trial), probe in search.probes.items():
        if concurrency and isinstance(probe, PointResult) and probe.metrics["valid"]:
            tier = "largest tier" if size == search.largest else "smaller tiers"
            kind = trials if trial else tier if probe.metrics["host_bytes"] else "no DRAM tier"
            probes.append(_with_waits(probe.metrics | {"kind": kind}))
    return probes


def _with_waits(row: Row) -> Row:
    """The TTFT that the target is held to."""
    return {**row, "p90_ttft_s": max(row.get(name) or 0 for name in ("p90_ttft_s", "p90_wait_s"))}
