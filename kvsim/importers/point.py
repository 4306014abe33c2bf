"""From one launch to settings that are known to resolve and deploy."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsim.config.schema import SECTIONS
from kvsim.deploy.deploy import Deployed, deploy
from kvsim.importers.checkpoint import translate_gpu, translate_model, translate_version
from kvsim.importers.drafting import translate_drafting
from kvsim.importers.front_end import translate_front_end
from kvsim.importers.labels import contradictions, translate_labels
from kvsim.importers.launch import Launch
from kvsim.importers.log import translate_log
from kvsim.importers.routers import translate_router
from kvsim.importers.sglang import check_prefill_cap, translate_sglang
from kvsim.importers.tiers import translate_tier
from kvsim.importers.translation import Translation
from kvsim.importers.unmodelled import check_unknown, check_unmodelled
from kvsim.importers.vllm import translate_vllm
from kvsim.importers.workload import translate_workload
from kvsim.scenario.resolve import resolve
from kvsim.scenario.scenario import Scenario
from kvsim.util.errors import InputError

PathLike = str | os.PathLike[str]

CONCURRENCY = "workload.concurrency"
_CONNECTOR_LEVELS = re.compile(r"\.kv_connector_extra_config|\.connectors\[\d+\]")
_INERT = ": has no effect: "


@dataclass(frozen=True)
class Request:
    """What the user adds to the recipe."""

    model: PathLike | None
    gpu: PathLike | None
    concurrency: str | int | Sequence[int] | None
    recipes: PathLike | None
    log: PathLike | None
    decode_log: PathLike | None
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Point:
    settings: dict[str, Any]  # by dotted key, without the concurrencies
    concurrencies: tuple[int, ...]
    guesses: dict[str, str]
    remarks: dict[str, str]  # for the comment beside a key
    warnings: tuple[str, ...]
    unused: tuple[tuple[str, str], ...]  # each one's place and name


def to_point(launch: Launch, request: Request) -> Point:
    out = _translate(launch, request)
    scenario, deployed = _deploy(launch, out.settings, request.settings)
    # The labels describe the recipe as it stands, which may deploy only with the user's changes.
    with suppress(InputError):
        unchanged = _deploy(launch, out.settings, {}) if request.settings else (scenario, deployed)
        out.warnings += contradictions(launch, *unchanged) if launch.servers else ()
    inert = dict(warning.split(_INERT, 1) for warning in deployed.warnings if _INERT in warning)
    own = {key for key, origin in scenario.origins.items() if origin.label == "--set"}
    dropped = inert.keys() - own
    out.warnings += (text for text in deployed.warnings if text.partition(_INERT)[0] not in dropped)
    settings = {
        key: value
        for key, value in scenario.plain_settings().items()
        if key not in (CONCURRENCY, *dropped) and not _is_default(key, value)
    }
    remarks = {}
    if length := deployed.assumed.get("speculation.acceptance_length"):
        remarks["speculation.draft_tokens"] = f"acceptance length {length:g}, from the catalog's curve"
    unused = [
        (_CONNECTOR_LEVELS.sub("", place), name) for each in launch.sources for place, name in each.unused()
    ]
    unused += [("no effect here", f"{key} ({inert[key]})") for key in dropped - out.guesses.keys()]
    guesses = {key: reason for key, reason in out.guesses.items() if key not in own}
    concurrencies = tuple(out.settings.get(CONCURRENCY, ()))
    return Point(settings, concurrencies, guesses, remarks, tuple(dict.fromkeys(out.warnings)), tuple(unused))


def _translate(launch: Launch, request: Request) -> Translation:
    out = Translation({"engine": launch.engine}, warnings=[*launch.warnings])
    model, gpu = translate_model(launch, request.model, out), translate_gpu(launch, request.gpu, out)
    for role, server in launch.servers.items():
        if launch.engine == "vllm":
            translate_vllm(server, role, model, gpu, out)
        else:
            translate_sglang(server, role, gpu, out)
        check_unmodelled(launch.engine, server, role, model, out)
    if launch.servers:
        translate_tier(launch, model, gpu, out)
        translate_drafting(launch, model, out)
    else:
        translate_labels(launch, model, gpu, out)
    translate_router(launch, out)
    translate_front_end(launch, out)
    translate_version(launch, model, out)
    translate_workload(launch, model, out)
    for role, server in launch.servers.items():
        if launch.engine == "sglang":
            check_prefill_cap(server, role, out)
        check_unknown(launch.engine, server, out)
    roles = list(launch.servers or launch.labels.layout)
    if request.decode_log and "decode" not in roles:
        raise InputError("has no decode role; give its log to --log, not --decode-log")
    for role, path in zip(roles, (request.log, request.decode_log), strict=False):
        if path:
            translate_log(Path(path).expanduser(), launch.engine, role, out)
    return out


def _deploy(
    launch: Launch, settings: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[Scenario, Deployed]:
    try:
        scenario = resolve(settings, settings=changes)
        return scenario, deploy(scenario)
    except InputError as error:
        reason = str(error).removeprefix("the scenario: ")
        if "not modelled" in reason or reason.startswith("--set"):
            raise InputError(reason) from None
        cause = "" if launch.servers else f"{launch.warnings[0]}: "
        raise InputError(f"{cause}{reason}. --set KEY=VALUE changes a setting") from None


def _is_default(key: str, value: Any) -> bool:
    """Such a line says nothing. `tp` stays, so that no role is left without a key."""
    section, _, name = key.rpartition(".")
    return name not in ("tp", "policy") and section in SECTIONS and getattr(SECTIONS[section], name) == value
