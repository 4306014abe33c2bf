"""Flags points whose labels contradict their figures, and says which label fits. It changes no prediction."""

import math
from collections.abc import Iterator, Sequence

from kvsim.catalog.lookup import GPUS, MODELS
from kvsim.engines import ENGINES
from kvsim.simulation.metrics import Metrics
from kvsim.simulation.uncertainty import HOST_HIT_FLOOR
from kvsim.util.errors import InputError
from kvsim.util.units import parse_number
from kvsim.validation.points.base import Lengths, Point
from kvsim.validation.points.read import shipped_points
from kvsim.validation.predict import Prediction, Predictor
from kvsim.validation.scores import LEAST_SCORED_CONCURRENCY

_SIZE_TOLERANCE = 1.02  # budgets and totals are rounded
# A run on the cache cliff is hard to predict, so a hit rate is out of reach only if a larger pool misses it too.
_GENEROUS_POOL = 1.5
_HIT_MARGIN = 0.1
_THROUGHPUT_MARGIN = 1.5
# With room to spare and few sessions, the workload alone sets the hit rate, and two GPUs may well agree.
_ROOMY_HIT = 0.9
_MANY_LANES = 64
_LENGTHS_APART = 2.0  # twice that where a few sessions set the means
_AMPLE_TIER = 16  # times the GPU pool


def audit(point: Point, prediction: Prediction, table: Sequence[Point], predictor: Predictor) -> list[str]:
    return [
        *_wrong_labels(point, prediction),
        *filter(None, [length_conflict(point, prediction)]),
        *_wrong_tier_size(point, prediction),
        *_host_hits_without_tier(point, prediction),
        *_copied_hits(point, table),
        *_out_of_reach(point, prediction, predictor),
    ]


def length_conflict(point: Point, prediction: Prediction) -> str | None:
    """Why the run cannot have played the workload that was simulated for it, if its lengths say so."""
    most_apart = _LENGTHS_APART if point.lanes >= LEAST_SCORED_CONCURRENCY else 2 * _LENGTHS_APART
    conflict = Lengths.of(point.measured).conflict(Lengths.of(prediction.metrics), most_apart)
    return (
        conflict and f"another workload: {conflict}; give its input_tokens and output_tokens, or its --trace"
    )


def _wrong_labels(point: Point, prediction: Prediction) -> Iterator[str]:
    """A row's GPU count against its layout, and a result file's own labels against the scenario given for it."""
    scenario, other = prediction.row.scenario, point.setup.other
    gpus = prediction.deployed.deployment.gpus
    labels = {
        "model": (MODELS.match(other.get("labelled_model", "")), scenario.model.name),
        "GPU": (GPUS.match(other.get("labelled_gpu", "")), scenario.gpu.name),
        "engine": (other.get("labelled_engine"), scenario.engine),
        "GPU count": (point.setup.columns.get("gpus", other.get("labelled_gpus")), gpus),
        "offload": (other.get("labelled_offload"), "dram" if scenario.host.has_tier else "none"),
    }
    for name, (label, simulated) in labels.items():
        if label is not None and str(label) != str(simulated):
            yield f"its {name} is labelled {label}, but its settings give {simulated}"


def _wrong_tier_size(point: Point, prediction: Prediction) -> Iterator[str]:
    """A budget is for the part of a node that one worker takes."""
    scenario, columns, roles = prediction.row.scenario, point.setup.columns, prediction.deployed.roles
    if not scenario.host.has_tier:
        return
    rank_gb = columns.get("host_gb_per_rank", roles[0].host_bytes / 1e9)
    node_gpus = min(scenario.serving.parallelism.gpus_per_worker, scenario.gpu.gpus_per_node)
    try:
        budget_gb = parse_number(point.setup.other.get("host_budget_gb"))
    except InputError:
        budget_gb = math.inf
    if rank_gb * node_gpus > _SIZE_TOLERANCE * budget_gb:
        yield (
            f"tier larger than its budget: {node_gpus} ranks of {rank_gb:.0f} GB against {budget_gb:g} GB; "
            f"the label that fits is {rank_gb * node_gpus:.0f} GB"
        )
    if total_gb := columns.get("host_gb_total"):
        sums_gb = (rank_gb * roles[0].gpus, rank_gb * sum(role.gpus for role in roles))
        if not any(math.isclose(total_gb, each, rel_tol=_SIZE_TOLERANCE - 1) for each in sums_gb):
            yield (
                f"reported DRAM is {total_gb:g} GB, but each rank allocates {rank_gb:.0f} GB; "
                f"the label that fits is {prediction.deployed.host_bytes / 1e9:.0f} GB"
            )


def _host_hits_without_tier(point: Point, prediction: Prediction) -> Iterator[str]:
    scenario, host_hit = prediction.row.scenario, point.measured.get("host_hit", 0)
    if host_hit > HOST_HIT_FLOOR and point.has_tier_split and not scenario.host.has_tier:
        other = ", or transfers counted as hits" if scenario.decode else ""
        yield f"host hits of {host_hit:.1%} with no tier; the label that fits is DRAM offload{other}"


def _copied_hits(point: Point, table: Sequence[Point]) -> Iterator[str]:
    """Of two runs with the same figures, the original is the one in the shipped table, or else the one with a tier."""
    shipped, columns = shipped_points(), point.setup.columns
    if "gpu_hit" not in point.measured or any(point.id == each.id for each in shipped):
        return
    for other in (*shipped, *table):
        theirs = other.setup.columns
        if "gpu_hit" not in other.measured or other.lanes != point.lanes or not _is_copy(point, other):
            continue
        backend = theirs.get("host_backend", "none")
        is_original = backend == "none" and columns.get("host_backend", "none") != "none"
        models, gpus = (
            {catalog.match(each.get(name, "")) for each in (columns, theirs)}
            for catalog, name in ((MODELS, "model"), (GPUS, "gpu"))
        )
        if len(models) == 1 and len(gpus) == 2 and not is_original:
            yield (
                f"copied hit rates: they are those of {other.id}, on another GPU; "
                f"the label that fits them is {theirs.get('gpu')} with host tier {backend}"
            )
            return


def _is_copy(point: Point, other: Point) -> bool:
    """Whether the hit rates agree, as they are or summed, more closely than chance explains."""
    hits = point.measured["gpu_hit"], point.measured.get("host_hit", 0)
    gpu, host = other.measured["gpu_hit"], other.measured.get("host_hit", 0)
    if gpu >= _ROOMY_HIT and point.lanes < _MANY_LANES:
        return False
    is_rounded = hits[0] == round(hits[0], 2 if gpu < _ROOMY_HIT else 3)
    return not is_rounded and any(
        math.dist(hits, each) < 1e-6 for each in ((gpu, host), (gpu, 0), (gpu + host, 0))
    )


def _out_of_reach(point: Point, prediction: Prediction, predictor: Predictor) -> Iterator[str]:
    scenario = prediction.row.scenario
    if not _excess(point, prediction.metrics):
        return
    role, pool_bytes = next(iter(scenario.roles)), prediction.deployed.roles[0].kv_bytes

    def trial(settings: dict[str, object]) -> Metrics:
        return predictor.overriding(settings).predict(point.setup).metrics

    try:
        excess = _excess(point, trial({f"{role}.kv_pool": f"{round(_GENEROUS_POOL * pool_bytes)} B"}))
        if not excess:
            return
        reason = f"{excess} is out of reach of its GPU pool, which gives {prediction.metrics['gpu_hit']:.1%}"
        if scenario.host.has_tier:
            tiered, label = prediction.metrics, "GPU and host hits counted as one"
        else:
            tiered = trial(
                {"host.backend": ENGINES[scenario.engine].usual_backend, "host.ratio": _AMPLE_TIER}
            )
            label = f"DRAM offload, with which {tiered['prefill_avoided']:.1%} of prefill is avoided"
    except InputError:
        return
    fits = not _excess(point, tiered | {"gpu_hit": tiered["prefill_avoided"]})
    yield f"{reason}; the label that fits is {label if fits else 'a larger pool'}"


def _excess(point: Point, metrics: Metrics) -> str | None:
    """The measured figure, if any, that says the run lost far less context than this simulation of it."""
    if metrics["gpu_hit"] is None:
        return None
    gpu_hit, tokens_per_s = point.measured.get("gpu_hit"), point.measured.get("total_tokens_per_s", 0)
    if gpu_hit is not None and point.has_tier_split and gpu_hit > metrics["gpu_hit"] + _HIT_MARGIN:
        return f"a GPU hit rate of {gpu_hit:.1%}"
    is_thrashing = metrics["prefill_avoided"] < (metrics["theoretical_hit"] or 0) - 2 * _HIT_MARGIN
    if gpu_hit is None and is_thrashing and tokens_per_s > _THROUGHPUT_MARGIN * metrics["total_tokens_per_s"]:
        return f"the hit rate behind {tokens_per_s:,.0f} tokens/s"
    return None
