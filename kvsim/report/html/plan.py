"""The page of a plan."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvsim.report.html.facts import facts_of
from kvsim.report.html.study import basis_labels, prices_section
from kvsim.report.page import Chart, Page, Section, Text, transcript
from kvsim.report.series import Row, origin_of
from kvsim.report.text.columns import Column
from kvsim.report.text.notes import basis_notes
from kvsim.report.text.plan import (
    advised,
    fleet_columns,
    outcome_column,
    print_deployments,
    print_fleets,
    print_frontiers,
    rerun_command,
    skipped_layouts,
)
from kvsim.studies.evaluate import PointResult
from kvsim.studies.loads import load_of
from kvsim.studies.planner.fleet_plan import FleetRecord
from kvsim.studies.planner.plan import PlanRecord
from kvsim.studies.planner.setup_search import SearchRecord
from kvsim.studies.prices import cost_metric
from kvsim.studies.saved import PATH_KEYS
from kvsim.util.format import counted
from kvsim.util.grouping import group

_TERMS = (
    "TTFT is the wait for a reply's first token, and interactivity the output tokens a second of one reply. "
    "Nine requests in ten do at least as well as the p90. A session-hour is one session kept open for an hour, "
    "pauses included. Token prices count cached input."
)
_TWO_ANSWERS = "two or more answers that meet the targets and have a price"


def plan_page(plan: PlanRecord | FleetRecord, command: str) -> Page:
    page = _fleet_page(plan) if isinstance(plan, FleetRecord) else _deployment_page(plan)
    answers, *others = page.sections
    lead = [Text(f"Targets: {plan.targets}.", "bold"), *answers.blocks, Text(_TERMS, "dim")]
    return replace(
        page,
        labels=basis_labels(plan.rows),
        verdict=plan.verdict.splitlines(),
        warnings=plan.warnings,
        sections=[
            replace(answers, blocks=lead, is_lead=True),
            *others,
            *prices_section(plan.prices, plan.points),
            *_scenario_section(plan),
        ],
        notes=[*basis_notes(plan.rows), f"The search took {counted(plan.runs, 'run')}."],
        command=command,
    )


def _scenario_section(plan: PlanRecord | FleetRecord) -> Iterator[Section]:
    if not plan.best:
        return
    scenario = plan.best.point.scenario
    # A page is for others to read, so it names files without the folders that they lie in here.
    names = {
        key: os.path.basename(path)
        for key in PATH_KEYS
        if os.path.isabs(path := scenario.settings.get(key, ""))
    }
    blocks = [
        Text("Save this as a .toml file, beside any file that it names, and give it to kvsim run.", "dim"),
        Text(replace(scenario, settings=scenario.settings | names).to_toml().strip(), "code"),
    ]
    if isinstance(plan, FleetRecord) and (command := rerun_command(plan)):
        blocks += [Text("Or, from the scenario that the plan was given:", "dim"), Text(command, "code")]
    yield Section("The answer as a scenario", blocks, is_detail=True)


def _deployment_page(plan: PlanRecord) -> Page:
    searches, costs = [], []
    for search, row in zip(plan.searches, plan.rows, strict=True):
        answer = advised(row)
        if probes := _probes(search):
            searches.append((search.name, probes, _with_waits(answer)))
        if answer.get(plan.cost):
            costs.append((search.name, answer[plan.cost], f"at {load_of(answer)}"))
    origin = origin_of(plan.rows, str(plan.targets))
    charts = [
        Chart(
            "search",
            "Each mark is a point that the search ran. Those in the shaded part miss the target. TTFT counts the "
            "waits of unfinished requests where that makes it longer.",
            (searches, plan.targets, origin),
            None if searches else "a valid point at a concurrency or a rate",
        ),
        Chart(
            "cost",
            "Each set-up runs at the load to plan for.",
            (costs, plan.cost, origin),
            None if len(costs) > 1 else _TWO_ANSWERS,
        ),
    ]
    sections = [Section("Answers", transcript(print_deployments, plan))]
    return Page(
        "plan", origin_of(plan.rows).subject, charts=charts, sections=sections, facts=facts_of(plan.points)
    )


def _probes(search: SearchRecord) -> list[Row]:
    trials, probes = "other speeds, pools and seeds" if search.ensemble else "other random seeds", []
    for (amount, size, trial), probe in search.probes.items():
        if amount and isinstance(probe, PointResult) and probe.metrics["valid"]:
            tier = "largest tier" if size == search.largest else "smaller tiers"
            kind = trials if trial else tier if probe.metrics["host_bytes"] else "no DRAM tier"
            probes.append(_with_waits(probe.metrics | {"kind": kind}))
    return probes


def _with_waits(row: Row) -> Row:
    """The TTFT that the target is held to."""
    return {**row, "p90_ttft_s": max(row.get(name) or 0 for name in ("p90_ttft_s", "p90_wait_s"))}


def _fleet_page(plan: FleetRecord) -> Page:
    record = plan.demands[-1]
    rows = [row for answer, row in zip(plan.answers, plan.rows, strict=True) if answer in record.answers]
    finalists = [(_fleet_name(row, rows, plan), _with_waits(row)) for row in rows if row["meets_targets"]]
    tried, cost = list(map(_with_waits, plan.tried(record))), cost_metric(rows)
    costs = [(name, row[cost], f"with {counted(row['gpus'], 'GPU')}") for name, row in finalists if row[cost]]
    origin = origin_of(plan.rows, f"{record.demand}, {plan.targets}")
    charts = [
        Chart(
            "frontier",
            "Each mark is a whole fleet that the search simulated, and those in the shaded part miss the target. "
            "The best few must hold on other random seeds too, which a cheaper one that holds here does not.",
            (tried, finalists, plan.targets, origin),
            None if tried else "a fleet that ran",
        ),
        Chart(
            "cost",
            "Each fleet is the smallest of its kind that meets the targets.",
            (costs, cost, origin),
            None if len(costs) > 1 else _TWO_ANSWERS,
        ),
    ]
    sections = [Section("Answers", transcript(print_fleets, plan))]
    if frontier := transcript(print_frontiers, plan):
        sections.append(Section("Cost against latency", frontier, is_detail=True))
    sections += _ruled_out(plan)
    winners = [each.result.point for demand in plan.demands if (each := demand.answers[0]).result]
    title = f"{origin_of(plan.rows).subject} for {' and '.join(str(each.demand) for each in plan.demands)}"
    return Page("plan", title, charts=charts, sections=sections, facts=facts_of(winners or plan.points))


def _fleet_name(row: Row, rows: Sequence[Row], plan: FleetRecord) -> str:
    differing = [key for key in ("scenario", *plan.varied_keys) if len({str(each[key]) for each in rows}) > 1]
    has_routers = len({each["router"] for each in rows if each["meets_targets"]}) > 1
    parts = [*(str(row[key]) for key in differing), row["layout"], row["router"] * has_routers]
    return ", ".join(filter(None, parts))


def _ruled_out(plan: FleetRecord) -> Iterator[Section]:
    """Each candidate that lost, by its best run for the answer's money."""
    record, budget = plan.demands[-1], plan.best and plan.prices.hourly(plan.best)
    within = [row for row in plan.tried(record) if not budget or row["dollars_per_hour"] <= budget]
    best = [
        min(rows, key=plan.targets.shortfall) for rows in group(within, lambda row: row["candidate"]).values()
    ]
    if lost := sorted((row for row in best if not row["meets_targets"]), key=plan.targets.shortfall):
        note = Text(
            "The nearest that each candidate came to the targets for no more than the answer costs.", "dim"
        )
        table = [*fleet_columns(lost, plan), outcome_column(lost)]
        yield Section("What the others lack", [note, table], is_detail=True)
    if skipped := skipped_layouts(plan):
        table = [
            Column("layout", list(skipped), is_label=True),
            Column("why", list(skipped.values()), is_label=True),
        ]
        yield Section("Skipped without a run", [table], is_detail=True)
