"""Results of every shape that a report must cope with, each simulated once."""

import tomllib
import warnings
from functools import cache

import polars as pl

import kvsim
from tests.studies import toys

ODD_NAMES = (
    r"$\frac{a$ costs $5_^ <script>alert(1)</script> & {{ 7*7 }}",
    "_hidden 中文 \x07\u202e\"'><img src=x onerror=alert(1)>",
    "W" * 150 + " long-" * 60 + "A",
    "W" * 150 + " long-" * 60 + "B",
)
# The first cannot be deployed, and the second rejects most requests.
BROKEN = (
    {"serving": {"tp": 1, "kv_pool": None}},
    {"max_context_tokens": 21_000, "workload": {"overflow": "reject"}},
)


class Subjects:
    def __init__(self, folder):
        self.folder = folder
        self.trace = folder / "sessions.jsonl"
        toys.write_sessions(self.trace)
        self.get = cache(self._make)

    def scenario(self, name="toy", **changes):
        scenario = tomllib.loads(toys.SCENARIO) | {"name": name}
        scenario["workload"]["trace"] = str(self.trace)
        for key, change in changes.items():
            if isinstance(change, dict):
                change = {k: v for k, v in (scenario[key] | change).items() if v is not None}
            scenario[key] = change
        return scenario

    def _make(self, name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", kvsim.KvsimWarning)
            return getattr(self, name)()

    def run(self):
        return kvsim.run(self.scenario(), concurrency=16)

    def one_point(self):
        return kvsim.sweep(self.scenario(), concurrency=16)

    def tiers(self):
        return kvsim.sweep(self.scenario(), concurrency=[2, 8, 16], vary={"host.size": [0, "40GB", "200GB"]})

    def fifty_loads(self):
        return kvsim.sweep(self.scenario(), concurrency=range(1, 51), vary=toys.SIZES, ensemble=0)

    def fifty_sizes(self):
        sizes = [0, *(f"{size}GB" for size in range(35, 280, 5))]
        return kvsim.sweep(self.scenario(), concurrency=16, vary={"host.size": sizes}, ensemble=0)

    def odd_names(self):
        pools = ({"kv_pool": f"{3000 + 1500 * at} blocks"} for at in range(len(ODD_NAMES)))
        scenarios = [self.scenario(name, serving=pool) for name, pool in zip(ODD_NAMES, pools, strict=True)]
        return kvsim.sweep(scenarios, vary=toys.SIZES)

    def partly_broken(self):
        broken = [
            self.scenario(name, **tables) for name, tables in zip(("fails", "rejects"), BROKEN, strict=True)
        ]
        return kvsim.sweep(self.scenario(), *broken, vary={"host.size": [0, "1MB", "200GB"]})

    def none_valid(self):
        return kvsim.sweep(self.scenario(**BROKEN[1]))

    def open_loop(self):
        scenario = self.scenario(workload={"driver": "open-loop", "concurrency": None, "warmup": None})
        return kvsim.sweep(scenario, vary=toys.SIZES)

    def one_token_replies(self):
        settings = {"workload.driver": "sequential"}
        scenario = self.scenario(workload={"warmup": None})
        trace = toys.prompts([1, 2], [1, 2, 3], output_tokens=1)
        return kvsim.sweep(scenario, trace=trace, concurrency=1, settings=settings)

    def plan(self):
        scenarios = (
            self.scenario(ODD_NAMES[0]),
            self.scenario(ODD_NAMES[2], serving={"kv_pool": "8000 blocks"}),
        )
        return kvsim.plan(scenarios, p90_ttft="2s", p90_interactivity=5, concurrency=[1, 2, 4, 8, 16, 32])

    def fleet(self):
        scenarios = [self.scenario(name, serving={"workers": "auto"}) for name in ODD_NAMES[::2]]
        return kvsim.plan(scenarios, concurrency=32, vary=toys.SIZES, ensemble=0)

    def hopeless_fleet(self):
        return kvsim.plan(self.scenario(serving={"workers": "auto"}), p90_ttft="90ms", concurrency=4)

    def hopeless_plan(self):
        return kvsim.plan(self.scenario(), p90_ttft="1ms", concurrency=[2, 4])

    def comparison(self):
        measured = {
            "id": [ODD_NAMES[0], "busy", "no hits"],
            "concurrency": [2, 16, 20],
            "gpu_hit": [0.9, 0.1, None],
            "host_hit": [0.0, 0.7, None],
            "total_tokens_per_s": [9_000.0, 60_000.0, 70_000.0],
        }
        pl.DataFrame(measured).write_csv(self.folder / "points.csv")
        return kvsim.compare(self.folder / "points.csv", scenario=self.scenario())
