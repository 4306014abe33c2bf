"""kvsim's pools and weights against a table of those that engines logged for ordinary models.

python experiments/logged_pools.py pools.csv
"""

import csv
import re
import sys
from pathlib import Path
from statistics import median

from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.engines import ENGINES
from kvsim.scenario.resolve import resolve
from kvsim.util.units import GIB


def _errors(row: dict[str, str], folder: Path) -> tuple[float, float | None]:
    version = re.match(r"\d+\.\d+", row["version"])
    memory = {"memory": f"{row['gpu_memory_gib']}GiB"} if row["gpu_memory_gib"] else {}
    serving = {key: row[key] for key in ("tp", "pp", "dp", "memory_fraction", "kv_dtype")}
    scenario = {
        "model": str(folder / row["config"]) if "/" in row["config"] else row["config"],
        "gpu": {"extends": row["gpu"], **memory},
        "engine": row["engine"],
        "engine_version": version[0] if version else ENGINES[row["engine"]].oldest,
        "max_context_tokens": row["max_context_tokens"] or None,
        "precision": row["precision"],
        "serving": serving | dict(each.split("=") for each in row["other_settings"].split()),
    }
    deployed = deploy(resolve(scenario))
    role, is_tokens = deployed.roles[0], row["compare"] == "tokens"
    logged = float(row["logged_tokens" if is_tokens else "logged_kv_gib"])
    pool_error = (role.gpu_tokens if is_tokens else role.kv_bytes / GIB) / logged - 1
    weights = next(
        float(step.result.split()[0]) for step in deployed.derivations if step.label.startswith("Weights")
    )
    return pool_error, weights / float(row["logged_weights_gib"]) - 1 if row["logged_weights_gib"] else None


def logged_errors(path: Path) -> tuple[dict[str, float], dict[str, float], dict[str, str]]:
    """By row: the errors of the pools, those of the weights, and the refusals."""
    pools, weights, refused = {}, {}, {}
    for row in csv.DictReader(path.read_text().splitlines()):
        name = f"{row['id']} {row['model']}, {row['engine']} {row['version']}"
        try:
            pools[name], weight_error = _errors(row, path.resolve().parent)
        except InputError as error:
            refused[name] = str(error)
            continue
        if weight_error is not None:
            weights[name] = weight_error
    return pools, weights, refused


if __name__ == "__main__":
    *found, refusals = logged_errors(Path(sys.argv[1]))
    for kind, errors, notable in zip(("pools", "weights"), found, (0.05, 0.02), strict=True):
        print(f"{len(errors)} {kind}; median error {median(map(abs, errors.values())):.1%}")
        print("".join(f"{error:+7.1%}  {name}\n" for name, error in errors.items() if abs(error) > notable))
    print("\n".join(f"refused {name}: {reason}" for name, reason in refusals.items()))
