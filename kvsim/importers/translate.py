"""Translates one launch into settings that are known to resolve and deploy."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsim.catalog.model import Model
from kvsim.config.scenario import Scenario
from kvsim.config.schema import SECTIONS
from kvsim.deploy.deploy import ResolvedDeployment, deploy
from kvsim.engines.arguments import Refused, Server, Translation, dashed
from kvsim.engines.flags import EngineFlags
from kvsim.engines.log import inert_warning
from kvsim.importers.checkpoint import translate_gpu, translate_model, translate_version
from kvsim.importers.inferencex import contradictions, translate_labels
from kvsim.importers.launch import Launch, importable_engines
from kvsim.importers.logs import translate_log
from kvsim.importers.routers import translate_front_end, translate_router
from kvsim.importers.tiers import translate_tier
from kvsim.scenario.keys import PARSERS
from kvsim.scenario.resolve import resolve
from kvsim.scenario.sources import TABLE_LABEL
from kvsim.util.errors import InputError

PathLike = str | os.PathLike[str]

CONCURRENCY = "workload.concurrency"
_CONNECTOR_LEVELS = re.compile(r"\.kv_connector_extra_config|\.connectors\[\d+\]")
_DYNAMO_FLAGS = re.compile("kv-events|kv-indexer|store-kv|kv-state|kv-read|-samples$|embedding-cache")
_MEMORY_WORDS = re.compile(
    r"(^|-)(kv|kvcache|mem|memory|offload\w*|evict\w*|radix|hicache|swa|prefix|quant\w*)(-|$)"
)
# InferenceX replays the whole corpus for these models, and its 256k variant for all others.
_WHOLE_CORPUS_MODELS = ("deepseek-v4", "glm-5.2", "minimax-m3", "kimi-k3")
_WHOLE_CORPUS_TOKENS = 1_000_000  # about its longest context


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
class ImportedPoint:
    settings: dict[str, Any]  # by dotted key, without the concurrencies
    concurrencies: tuple[int, ...]
    guesses: dict[str, str]
    remarks: dict[str, str]  # for the comment beside a key
    warnings: tuple[str, ...]
    unused: tuple[tuple[str, str], ...]  # each one's place and name


def translate(launch: Launch, request: Request) -> ImportedPoint:
    out = _gather_settings(launch, request)
    scenario, deployed = _deploy(launch, out.settings, request.settings)
    # The labels describe the recipe as it stands, which may deploy only with the user's changes.
    with suppress(InputError):
        unchanged = _deploy(launch, out.settings, {}) if request.settings else (scenario, deployed)
        out.warnings += contradictions(launch, *unchanged) if launch.servers else ()
    inert = deployed.inert
    own = {key for key, origin in scenario.origins.items() if origin.label == "--set"}
    dropped = inert.keys() - own
    settled = {inert_warning(key, inert[key]) for key in dropped}
    out.warnings += (text for text in deployed.warnings if text not in settled)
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
    return ImportedPoint(
        settings, concurrencies, guesses, remarks, tuple(dict.fromkeys(out.warnings)), tuple(unused)
    )


def _gather_settings(launch: Launch, request: Request) -> Translation:
    out = Translation(PARSERS, {"engine": launch.engine}, warnings=[*launch.warnings])
    engine = launch.engine_flags
    model, gpu = translate_model(launch, request.model, out), translate_gpu(launch, request.gpu, out)
    for role, server in launch.servers.items():
        engine.read_role(server, role, model, gpu, out)
        _check_unmodelled(launch, server, role, model, out)
    if launch.servers:
        translate_tier(launch, model, gpu, out)
        _translate_drafting(launch, model, out)
    else:
        translate_labels(launch, model, gpu, out)
    translate_router(launch, out)
    translate_front_end(launch, out)
    translate_version(launch, model, out)
    _translate_workload(launch, model, out)
    for role, server in launch.servers.items():
        engine.check_release(server, role, out)
        _check_unknown(engine, server, out)
    roles = list(launch.servers or launch.labels.layout)
    if request.decode_log and "decode" not in roles:
        raise InputError("has no decode role; give its log to --log, not --decode-log")
    for role, path in zip(roles, (request.log, request.decode_log), strict=False):
        if path:
            translate_log(Path(path).expanduser(), launch, role, out)
    return out


def _translate_drafting(launch: Launch, model: Model, out: Translation) -> None:
    """Under P/D the decode role drafts, so its flags count. The other's are only checked."""
    *others, drafting = launch.servers.values()
    for server in others:
        launch.engine_flags.read_drafting(server, model, Translation(PARSERS))
    launch.engine_flags.read_drafting(drafting, model, out)
    if "speculation.draft_tokens" in out.settings:
        out.put("speculation.acceptance_length", launch.acceptance_length)


def _translate_workload(launch: Launch, model: Model, out: Translation) -> None:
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
            is_whole, reason = context_tokens >= _WHOLE_CORPUS_TOKENS, "by the context length"
        out.guess("workload.trace", "agentx" if is_whole else "agentx-256k", reason)
    if launch.concurrencies:
        out.put("workload.concurrency", launch.concurrencies)
    elif launch.named_concurrencies:
        out.guess("workload.concurrency", launch.named_concurrencies, "from the recipe's name")


def _check_unmodelled(launch: Launch, server: Server, role: str, model: Model, out: Translation) -> None:
    out.check(server.flags, launch.engine_flags.unmodelled)
    has_windows = any(layers.window_tokens for layers in model.attention)
    caches = out.settings.get(
        f"{role}.prefix_caching", role != "decode" or launch.profile.decode_caches_prefixes
    )
    # Builds take over features from other engines under the same names, so every engine's tables apply.
    for each in importable_engines().values():
        for applies, features in (
            (has_windows, each.unmodelled_with_windows),
            (model.recurrent, each.unmodelled_with_states),
            (model.recurrent and caches, each.unmodelled_with_cached_states),
            (role != "prefill", each.unmodelled_in_decode),
        ):
            if applies:
                out.check(server.flags, features)
        for environment in server.environments:
            out.check(environment, each.unmodelled_variables)


def _check_unknown(engine: EngineFlags, server: Server, out: Translation) -> None:
    """A flag of a release or a fork that kvsim does not know, whose name says that it matters."""
    for place, flag in server.flags.unused():
        name = dashed(flag).partition(".")[0].removeprefix("no-")
        is_new = place == server.flags.place and name not in engine.names and not name.startswith("dyn-")
        if is_new and _MEMORY_WORDS.search(name) and not _DYNAMO_FLAGS.search(name):
            out.check(server.flags, {flag: Refused("this flag, which seems to change memory or caching,")})


def _deploy(
    launch: Launch, settings: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[Scenario, ResolvedDeployment]:
    try:
        scenario = resolve(settings, settings=changes)
        return scenario, deploy(scenario)
    except InputError as error:
        reason = ": ".join((*(place for place in error.places if place != TABLE_LABEL), error.reason))
        if error.code == "not_modelled" or error.places[:1] == ("--set",):
            raise InputError(reason, key=error.key, code=error.code) from None
        cause = "" if launch.servers else f"{launch.warnings[0]}: "
        raise InputError(f"{cause}{reason}. --set KEY=VALUE changes a setting", key=error.key) from None


def _is_default(key: str, value: Any) -> bool:
    """Such a line says nothing. `tp` stays, so that no role is left without a key."""
    section, _, name = key.rpartition(".")
    return name not in ("tp", "policy") and section in SECTIONS and getattr(SECTIONS[section], name) == value
