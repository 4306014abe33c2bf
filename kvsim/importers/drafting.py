"""Speculative decoding: which of the model's drafters runs, and how many tokens it drafts."""

import re

from kvsim.catalog.model import Model
from kvsim.importers.launch import Launch, Server
from kvsim.importers.options import Options, parse_count
from kvsim.importers.translation import Translation, Unmodelled
from kvsim.util.errors import InputError
from kvsim.util.units import parse_number, parse_whole

_SGLANG_DEFAULT_STEPS = 3


def translate_drafting(launch: Launch, model: Model, out: Translation) -> None:
    """Under P/D the decode role drafts, so its flags count."""
    translate = _vllm if launch.engine == "vllm" else _sglang
    *others, drafting = launch.servers.values()
    for server in others:
        translate(server, model, Translation())
    translate(drafting, model, out)
    if "speculation.draft_tokens" in out.settings:
        out.put("speculation.acceptance_length", launch.acceptance_length)


def _vllm(server: Server, model: Model, out: Translation) -> None:
    config = server.flags.table("speculative-config")
    short = {"method": "spec-method", "model": "spec-model", "num_speculative_tokens": "spec-tokens"}
    if not config and not (
        config := Options({k: server.flags.take(v) for k, v in short.items()}, "spec-tokens")
    ):
        return
    drafter = config.take("model", default="")
    named = re.search(r"eagle3|eagle|dspark|dflash", drafter.lower())
    method = config.take("method", default=named[0] if named else "draft_model" if drafter else "mtp")
    traits = f"{drafter} {config.take('draft_sample_method', default='greedy')}"
    _choose_draft("mtp" if method.endswith("mtp") else method, traits, model, out)
    if "num_speculative_tokens" not in config:
        raise InputError(f"{config.place}: add num_speculative_tokens")
    out.copy(
        config,
        "speculation",
        {
            "draft_tokens": "num_speculative_tokens",
            "acceptance_length": "synthetic_acceptance_length",
        },
    )
    config.take("rejection_sample_method")
    out.put("speculation.adaptive_verification", config.switch("enable_adaptive_verification") or None)
    if config.switch("disable_eagle_block_drop"):
        out.put("switches.drop_last_block", False)
    out.check(config, {"num_speculative_tokens_per_batch_size": Unmodelled("a draft length by batch size")})


def _sglang(server: Server, model: Model, out: Translation) -> None:
    flags = server.flags
    if not (method := flags.take("speculative-algorithm speculative-algo", default="").lower()):
        return
    drafter = flags.take("speculative-draft-model-path speculative-draft-model", default="")
    is_own_head = method == "nextn" or (method == "eagle" and "eagle" not in drafter.lower())
    _choose_draft("mtp" if is_own_head else method, drafter, model, out)
    steps = flags.take("speculative-num-steps", parse_whole)
    verified = flags.take("speculative-num-draft-tokens speculative-dflash-block-size", parse_count)
    drafted = flags.take("speculative-dspark-block-size", parse_count, verified and verified - 1)
    if flags.take("speculative-eagle-topk", parse_count, 1) > 1:
        out.warn("speculative-eagle-topk: tree drafting is not modelled; one chain is drafted")
        drafted = steps
    if drafted or steps:
        out.put("speculation.draft_tokens", drafted or steps)
    else:
        out.guess("speculation.draft_tokens", _SGLANG_DEFAULT_STEPS, "no flag gives the draft length")
    forced = server.variable(
        "SGLANG_SIMULATE_ACC_LEN", lambda length: str(length) != "-1" and parse_number(length)
    )
    out.put("speculation.acceptance_length", forced or None)


def _choose_draft(method: str, traits: str, model: Model, out: Translation) -> None:
    """A drafter named `eagle3-gqa` wins over `eagle3` where the launch says `gqa` too."""
    method = "eagle3" if method.lower() == "eagle" else method.lower()
    if method not in ("mtp", "eagle3", "dspark", "dflash"):
        raise InputError(
            f"speculative decoding by {method} is not modelled; kvsim has MTP, EAGLE, DSpark and DFlash"
        )
    words = {method, *re.split(r"[\W_]", traits.lower())}
    fitting = [name for name, draft in model.drafts.items() if draft.method == method]
    named = [name for name in fitting if words.issuperset(name.split("-"))]
    if fitting:
        out.put("speculation.method", max(named, key=len) if named else fitting[0])
    else:
        stand_in = next(iter(model.drafts), "a drafter of one layer")
        out.warn(f"the catalog has no {method} drafter for {model.name}; {stand_in} stands in for it")
