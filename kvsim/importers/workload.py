"""The load: which corpus a benchmark replays, for how long, and at which concurrencies."""

import re

from kvsim.catalog.model import Model
from kvsim.config.workload import WorkloadSettings
from kvsim.importers.launch import Launch
from kvsim.importers.options import Options
from kvsim.importers.translation import Translation
from kvsim.util.fields import parsers

_PARSERS = parsers(WorkloadSettings)
# InferenceX replays the whole corpus for these models, and its 256k variant for all others.
_WHOLE_CORPUS_MODELS = ("deepseek-v4", "glm-5.2", "minimax-m3", "kimi-k3")
_CORPUS_TOKENS = {"agentx": 1_000_000, "agentx-256k": 256_000}  # about the longest context of each


def parse_concurrencies(value: object) -> tuple[int, ...]:
    """A list, or text such as `4x8x16`."""
    listed = re.sub(r"(?<=\d)[x ](?=\d)", ",", value) if isinstance(value, str) else value
    return tuple(dict.fromkeys(_PARSERS["concurrency"](listed)))


def read_workload(options: Options, launch: Launch) -> None:
    """From aiperf's flags, or from the variables that InferenceX makes them of."""
    launch.workload = {
        "duration": options.take("DURATION benchmark-duration", _PARSERS["duration"]),
        "seed": options.take("random-seed", _PARSERS["seed"]),
    }
    corpora = [options.take(name) for name in ("WEKA_LOADER_OVERRIDE", "public-dataset", "HF_WEKA_DATASET")]
    if corpus := next(filter(None, corpora), options.take("input-file")):
        if re.search(r"weka.062126(.256k)?$", corpus):
            launch.workload["trace"] = "agentx-256k" if corpus.endswith("256k") else "agentx"
        else:
            launch.warnings.append(f"the data set {corpus} is not built in; give its file to --trace")


def translate_workload(launch: Launch, model: Model, out: Translation) -> None:
    for name, value in launch.workload.items():
        out.put(f"workload.{name}", value)
    context_tokens = out.settings.get("max_context_tokens", model.context_tokens)
    if "workload.trace" not in out.settings:
        if launch.is_inferencex:
            is_whole, reason = (
                model.name.startswith(_WHOLE_CORPUS_MODELS),
                "InferenceX's choice for this model",
            )
        else:
            is_whole, reason = context_tokens >= _CORPUS_TOKENS["agentx"], "by the context length"
        out.guess("workload.trace", "agentx" if is_whole else "agentx-256k", reason)
    if launch.concurrencies:
        out.put("workload.concurrency", launch.concurrencies)
    elif launch.named_concurrencies:
        out.guess("workload.concurrency", launch.named_concurrencies, "from the recipe's name")
