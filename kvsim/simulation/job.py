"""One simulation, from what it depends on to what is kept of it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvsim.simulation.metrics import MOST_REJECTED, Metrics, hides_waits, measure
from kvsim.simulation.sample import is_rejected
from kvsim.simulation.simulate import Outcome, simulate
from kvsim.spec import Deployment, Driver, LoadSpec, PagedOptions
from kvsim.trace.trace import Trace
from kvsim.workload.agentx import STAND_INS
from kvsim.workload.replay.drivers import complete_spec
from kvsim.workload.replay.load import Load, build_load
from kvsim_kernels.sim.state import PS_PER_S, Status

OnProgress = Callable[[float], None]

SATURATED = 0.95  # of the time

# Past both of these, throughput is so far below the hardware's that it looks like a mistake.
_THRASHING_WAIT_S = 300
_THRASHING_SHARE = 0.5  # of the prompt tokens


@dataclass(frozen=True)
class Run:
    """Plain data, small whatever the number of requests, so that it can be saved or sent."""

    metrics: Metrics
    warnings: dict[str, str]  # by kind, so that a sweep can give each kind once
    timeline: dict[str, list[float]]


@dataclass(frozen=True, eq=False)
class Job:
    deployment: Deployment
    spec: LoadSpec
    trace: Trace

    @cached_property
    def key(self) -> str:
        """Equal for jobs that give equal runs."""
        return hashlib.sha256(repr((self.deployment, self.spec, self.trace.fingerprint)).encode()).hexdigest()

    @cached_property
    def driver(self) -> Driver:
        return complete_spec(self.trace, self.spec).driver

    @property
    def effort(self) -> float:
        """A guess at the cost, in no unit."""
        return (self.spec.concurrency or self.spec.rate or 1) * (self.spec.duration_s or 3600)

    def replay(self, on_progress: OnProgress | None = None) -> tuple[Outcome, Load]:
        load = build_load(self.trace, self.spec, self.deployment.max_context_tokens)
        return simulate(self.deployment, load, seed=self.spec.seed, on_progress=on_progress), load

    def run(self, on_progress: OnProgress | None = None) -> Run:
        outcome, load = self.replay(on_progress)
        metrics = measure(outcome, load, self.deployment.gpus)
        warnings = {text: text for text in load.warnings}
        if metrics["rejected"]:
            warnings["rejected"] = self._describe_rejections(outcome, load, metrics)
        elif not metrics["requests"]:
            warnings["empty"] = (
                "no request finished in the measured window, so the run is not valid. "
                "Raise workload.duration, or lower the load."
            )
        if self.deployment.serving.prefix_caching and (thrashing := _describe_thrashing(outcome)):
            warnings["thrashing"] = thrashing
        if metrics["overloaded"]:
            warnings["unsteady"] = (
                "the deployment is overloaded: requests arrive faster than it serves them, so the queue keeps growing. "
                "There is no steady state, and the latencies depend on the length of the run. Lower the load, or add "
                "GPUs."
            )
        if hides_waits(metrics):
            warnings["overloaded"] = (
                "the TTFT hides the longest waits: a session that waits sends nothing more, and "
                f"{metrics['unfinished']:,} requests never finished. With those waits, its p90 is at least "
                f"{metrics['p90_wait_s']:,.0f} s, not {metrics['p90_ttft_s']:.3g} s."
            )
        for tier, name in (("host", "host tier"), ("store", "store"), ("disk", "disk")):
            if metrics[f"{tier}_written_bytes"] and not metrics[f"{tier}_read_bytes"]:
                use = "only passes KV on to the disk" if metrics["disk_read_bytes"] else "buys nothing"
                warnings[tier] = f"the {name} is written and never read, so it {use} at this load."
        warnings |= _describe_disk(self.deployment, metrics)
        samples = outcome.timeline
        timeline = {"time_s": (samples["time_ps"] / PS_PER_S - outcome.window_s[0]).tolist()}
        timeline |= {name: samples[name].tolist() for name in samples.dtype.names or () if name != "time_ps"}
        return Run(metrics, warnings, timeline)

    def _describe_rejections(self, outcome: Outcome, load: Load, metrics: Metrics) -> str:
        row = outcome.rows[np.argmax(is_rejected(outcome.rows))]
        source, sessions = int(row["source"]), self.trace._sessions
        name = f"request {source + 1:,} of {self.trace.name}"
        if sessions:
            session = load.session[source]
            name = (
                f"request {source - sessions.first_request[session] + 1:,} of session {sessions.id[session]}"
            )
        engine, chunk_tokens = self.deployment.serving.engine, self.deployment.serving.chunk_tokens
        if row["status"] == Status.OVER_CONTEXT:
            reason = (
                f"pass the context limit of {self.deployment.max_context_tokens:,}. Raise max_context_tokens"
            )
            if self.spec.overflow == "reject" and self.trace._kind != "synthetic":
                reason += ', or set workload.overflow = "compact"'
            if self.trace.stand_in:
                reason += _shorter_corpus(self.deployment.max_context_tokens)
        elif (
            isinstance(engine, PagedOptions) and engine.whole_prompts and row["prompt_tokens"] > chunk_tokens
        ):
            reason = f"need a step of over {chunk_tokens:,}. Turn chunked_prefill on, or raise chunk_tokens"
        else:
            reason = (
                f"do not fit the GPU pool of {_pool_sizes(self.deployment)}. Raise memory_fraction or kv_pool"
            )
        total = metrics["rejected"] + metrics["requests"]
        validity = "" if metrics["valid"] else f", which is over {MOST_REJECTED:.0%}, so the run is not valid"
        return (
            f"{metrics['rejected']:,} of {total:,} requests were rejected{validity}. The first was {name}: its "
            f"{row['prompt_tokens']:,} prompt and {row['output_tokens']:,} output tokens {reason}."
        )


def _describe_disk(deployment: Deployment, metrics: Metrics) -> dict[str, str]:
    tier, warnings = deployment.tiers[-1] if deployment.tiers else None, {}
    if not (tier and tier.disk):
        return {}
    wear, rating = metrics["drive_writes_per_day"], tier.disk.rated_writes_per_day
    if wear and wear > rating:
        warnings["wear"] = (
            f"the disk takes {wear:,.3g} drive writes a day at this load, and is rated for {rating:g}, so it would "
            f"wear out {wear / rating:,.3g} times as fast. Spread the writes over more capacity, or write less."
        )
    if metrics["disk_write_busy"] > SATURATED:
        warnings["disk_behind"] = (
            "the disk cannot keep up with its writes, so their backlog pins the memory above it, and some KV is "
            "never stored. Raise disk.count or disk.write_bandwidth."
        )
    elif metrics["disk_dropped_bytes"] and not tier.evicts:
        warnings["disk_full"] = (
            "the disk has filled up, and its back end never evicts from it, so it takes nothing new. "
            'Set disk.eviction = "lru" if you clean it from outside, or raise disk.size.'
        )
    return warnings


def _shorter_corpus(limit_tokens: int) -> str:
    longest = {name: each.max_context_tokens for name, each in STAND_INS.items()}
    fitting = (name for name, tokens in longest.items() if tokens and tokens <= limit_tokens)
    return next((f", or use --trace {name}" for name in fitting), "")


def _pool_sizes(deployment: Deployment) -> str:
    first, *decode = (f"{role.context_tokens:,} tokens" for role in deployment.roles)
    sizes = f"{first} for prefill and {decode[0]} for decode" if decode else first
    return sizes + ", less windows and states" * (len(deployment.serving.groups) > 1)


def _describe_thrashing(outcome: Outcome) -> str | None:
    """It reads the warm-up too, since a run that thrashes may finish no measured request."""
    if not (started := outcome.rows["first_token_ps"] > 0).any():
        return None
    rows = outcome.rows
    evicted, prompt = (
        rows[name][started].sum(dtype=np.int64) for name in ("evicted_misses", "prompt_tokens")
    )
    if (lost := evicted / prompt) < _THRASHING_SHARE:
        return None
    if (
        wait_s := np.median((rows["first_token_ps"] - rows["sent_ps"])[started]) / PS_PER_S
    ) < _THRASHING_WAIT_S:
        return None
    return (
        f"the cache thrashes: {lost:.0%} of prompt tokens are evicted before their next use, and half of all "
        f"requests, warm-up included, wait over {wait_s:,.0f} s for a token. Lower the load, or add memory."
    )
