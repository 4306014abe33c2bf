"""The router in front of the workers, or the engine's own balancing where there is none."""

from kvsim._errors import InputError
from kvsim._fields import fold
from kvsim._units import parse_number
from kvsim.scenario._import._launch import Launch, Server
from kvsim.scenario._import._options import Options
from kvsim.scenario._import._translation import Translation, Unmodelled
from kvsim.scenario._keys import PARSERS

_DYNAMO = {
    "affinity": "router-session-affinity-ttl-secs",
    "guess_ttl": "router-ttl-secs",
    "prefill_load_scale": "router-prefill-load-scale router-kv-overlap-score-weight kv-overlap-score-weight",
    "overlap_credit": "router-kv-overlap-score-credit",
}
_GATEWAY = {
    "cache_threshold": "cache-threshold",
    "balance_absolute": "balance-abs-threshold",
    "balance_relative": "balance-rel-threshold",
}
_UNMODELLED = {
    "active-decode-blocks-threshold": Unmodelled("passing over busy workers"),
    "active-prefill-tokens-threshold": Unmodelled("passing over busy workers"),
    "active-prefill-tokens-threshold-frac": Unmodelled("passing over busy workers"),
    "router-queue-threshold": Unmodelled("a queue in the router"),
    "router-policy-config": Unmodelled("a cost function of your own"),
}
# Far above the 0 to 1 that tuning uses: such a temperature is set to make the choice uniform.
_UNIFORM_TEMPERATURE = 100


def translate_router(launch: Launch, out: Translation) -> None:
    product, flags = fold(launch.router or ""), launch.router_options.flags
    if not launch.servers:
        policy = "kv-cost" if product.startswith("dynamo") else "consistent-hash"
        out.guess("router.policy", policy, "as in most of InferenceX's recipes")
    elif product.startswith("dynamo"):
        _dynamo(launch.router_options, out)
    elif (
        product.endswith("router")
        or (product == "sglang" and "decode" in launch.servers)
        or "policy" in flags
        or "prefill-policy" in flags
    ):
        _gateway(launch, flags, out)
    elif product not in ("", "vllm", "sglang", "none"):
        raise InputError(
            f"the frontend {launch.router} is not modelled; kvsim has Dynamo's and the engines' routers"
        )
    for role, server in launch.servers.items():
        # Dynamo names the prefill rank itself.
        if role == "decode" or "router.policy" not in out.settings:
            key = "router.decode_policy" if role == "decode" else "router.policy"
            if server.flags.peek("load-balance-method") not in ("auto", "follow_bootstrap_room"):
                out.put(key, server.flags.take("load-balance-method", _parse_policy))
    if "router.policy" not in out.settings:
        policy = "least-loaded" if launch.engine == "vllm" else "round-robin"
        out.guess("router.policy", policy, "no router is named, so the engine balances its ranks")
    out.check(flags, _UNMODELLED)


def _parse_policy(value: object) -> str:
    try:
        return PARSERS["router.policy"](value)
    except InputError:
        raise InputError(
            f"routing by {value} is not modelled; docs/scenarios.md lists the policies"
        ) from None


def _dynamo(frontend: Server, out: Translation) -> None:
    """Each flag has a variable, which it overrides."""
    flags = frontend.flags
    for name, aliases in _DYNAMO.items():
        out.put(f"router.{name}", frontend.variable(f"DYN_{aliases.split()[0]}", PARSERS[f"router.{name}"]))
    out.copy(flags, "router", _DYNAMO)
    out.put("router.kv_events", flags.switch("router-kv-events kv-events"))
    policy = flags.take("router-mode", _parse_policy, frontend.variable("DYN_ROUTER_MODE", _parse_policy))
    out.put("router.policy", policy or "round-robin")
    temperature = flags.take(
        "router-temperature", parse_number, frontend.variable("DYN_ROUTER_TEMPERATURE", parse_number)
    )
    if policy == "kv-cost" and temperature:
        if temperature >= _UNIFORM_TEMPERATURE:
            out.guess("router.policy", "random", f"a router temperature of {temperature:g} hides the costs")
        else:
            out.warn(
                "router-temperature: drawing among the cheaper workers is not modelled; the cheapest wins"
            )


def _gateway(launch: Launch, flags: Options, out: Translation) -> None:
    """sglang-router, and vllm-router, which has the same flags."""
    out.guess("router.policy", "cache-aware", f"the default of {launch.router}")
    out.put("router.policy", flags.take("policy", _parse_policy))
    out.put("router.policy", flags.take("prefill-policy", _parse_policy))
    out.put("router.decode_policy", flags.take("decode-policy", _parse_policy))
    out.copy(flags, "router", _GATEWAY)
