"""What stands before the workers: the router, or the engine's own balancing, and the front end that tokenises."""

from kvsim.engines.arguments import Options, Refused, Server, Translation, Unmodelled, parse_count
from kvsim.importers.launch import Launch, importable_engines
from kvsim.scenario.keys import PARSERS
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, fold, parse_boolean
from kvsim.util.units import parse_number

TRTLLM_PROXY = "trtllm-serve"
PROXY_ROLES = {"prefill": "context_servers", "decode": "generation_servers"}  # in its config
_PROXY_POLICIES = {
    "round_robin": "round-robin",
    "load_balancing": "least-loaded",
    "kv_cache_aware": "kv-cost",
    "conversation": "consistent-hash",
}
_DYNAMO = {
    "affinity": "router-session-affinity-ttl-secs",
    "guess_ttl": "router-ttl-secs",
    "prefill_load_scale": "router-prefill-load-scale router-kv-overlap-score-weight kv-overlap-score-weight",
    "overlap_credit": "router-kv-overlap-score-credit",
    "host_credit": "router-host-cache-hit-weight",
}
_GATEWAY = {
    "cache_threshold": "cache-threshold",
    "balance_absolute": "balance-abs-threshold",
    "balance_relative": "balance-rel-threshold",
}
_STACK_POLICIES = {
    "roundrobin": "round-robin",
    "session": "consistent-hash",
    "prefixaware": "cache-aware",
    "kvaware": "kv-cost",
}
_UNMODELLED = {
    "active-decode-blocks-threshold": Unmodelled("passing over busy workers"),
    "active-prefill-tokens-threshold": Unmodelled("passing over busy workers"),
    "active-prefill-tokens-threshold-frac": Unmodelled("passing over busy workers"),
    "router-queue-threshold": Unmodelled("a queue in the router"),
    "router-policy-config": Unmodelled("a cost function of your own"),
    "router-conditional-disagg": Refused("prefill on decode workers"),
    "router-prefill-load-model": Unmodelled("a model of the prefill load"),
    "router-track-output-blocks": Unmodelled("counting output blocks as load"),
    "router-predicted-ttl-secs": Unmodelled("guessing beside the workers' events"),
    "router-session-affinity-mode": Unmodelled("an affinity that yields", harmless="hard"),
    "shared-cache-type": Unmodelled("credit for a shared store"),
    "max-concurrent-requests": Unmodelled("a queue in the router", harmless="-1"),
}
_AUTOMATIC = (None, "auto", "follow_bootstrap_room")
# Far above the 0 to 1 that tuning uses: such a temperature is set to make the choice uniform.
_UNIFORM_TEMPERATURE = 100


def translate_router(launch: Launch, out: Translation) -> None:
    product, flags = fold(launch.router or ""), launch.router_options.flags
    if not launch.servers:
        policy = "kv-cost" if product.startswith("dynamo") else "consistent-hash"
        out.guess("router.policy", policy, "as in most of InferenceX's recipes")
    elif product.startswith("dynamo"):
        _dynamo(launch.router_options, out)
        _check_events(launch, out)
    elif product == fold(TRTLLM_PROXY):
        _trtllm_proxy(launch, flags, out)
    elif (
        product.endswith("router")
        or (product == "sglang" and "decode" in launch.servers)
        or "policy" in flags
        or "prefill-policy" in flags
    ):
        _gateway(launch, flags, out)
    elif product not in ("", "none", *importable_engines()):
        raise InputError(
            f"the frontend {launch.router} is not modelled; kvsim has Dynamo's and the engines' routers"
        )
    elif launch.balancer and "serving" in launch.servers and launch.servers["serving"].workers > 1:
        out.guess("router.policy", *launch.balancer)
        if out.settings.get("serving.dp", 1) > 1:
            _route_to_workers(out)
    for role, server in launch.servers.items():
        # Dynamo names the prefill rank itself.
        if role == "decode" or "router.policy" not in out.settings:
            key = "router.decode_policy" if role == "decode" else "router.policy"
            if server.flags.peek("load-balance-method") not in _AUTOMATIC:
                out.put(key, server.flags.take("load-balance-method", _parse_policy))
    if "router.policy" not in out.settings:
        policy = launch.engine_flags.balancing_policy
        out.guess("router.policy", policy, "no router chooses among the ranks, so the engine balances them")
    for options in (flags, *(each.prefixed("DYN_") for each in launch.router_options.environments)):
        out.check(options, _UNMODELLED)


def translate_front_end(launch: Launch, out: Translation) -> None:
    """Under P/D the prefill role's counts, since it reads the prompts."""
    if fold(launch.router or "").startswith("dynamo"):
        # It tokenises by itself, unless it is told to call the engine's Python code.
        processor = launch.router_options.flags.take("dyn-chat-processor chat-processor", default="dynamo")
        if processor == "dynamo":
            out.put("timing.front_end", "rust")
    elif launch.servers:
        launch.engine_flags.read_front_end(next(iter(launch.servers.values())), out)


def _parse_policy(value: object) -> str:
    try:
        return PARSERS["router.policy"](value)
    except InputError:
        raise InputError(
            f"routing by {value} is not modelled; docs/reference/clusters.md lists the policies"
        ) from None


def _dynamo(frontend: Server, out: Translation) -> None:
    """Each flag has a variable, which it overrides."""
    flags = frontend.flags
    for name, aliases in _DYNAMO.items():
        for alias in reversed(aliases.split()):
            out.put(f"router.{name}", frontend.variable(f"DYN_{alias}", PARSERS[f"router.{name}"]))
    out.copy(flags, "router", _DYNAMO)
    out.put("router.kv_events", frontend.variable("DYN_ROUTER_USE_KV_EVENTS", parse_boolean))
    out.put("router.kv_events", flags.switch("router-kv-events kv-events"))
    policy = flags.take("router-mode", _parse_policy, frontend.variable("DYN_ROUTER_MODE", _parse_policy))
    is_load_aware = flags.switch("load-aware")
    if is_load_aware or (is_load_aware is None and frontend.variable("DYN_ROUTER_LOAD_AWARE", parse_boolean)):
        policy = "kv-cost"
        out.settings |= {"router.overlap_credit": 0.0, "router.kv_events": False}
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


def _ranks(role: str, out: Translation) -> int:
    return out.settings[f"{role}.workers"] * out.settings.get(f"{role}.dp", 1)


def _check_events(launch: Launch, out: Translation) -> None:
    """Dynamo's index of the workers' caches is fed by their events, and stays empty without them."""
    if out.settings["router.policy"] != "kv-cost" or out.settings.get("router.kv_events") is False:
        return
    role, server = next(iter(launch.servers.items()))
    is_on = launch.engine_flags.publishes_events(server)
    if _ranks(role, out) > 1 and not (is_on or server.publishes_events):
        out.guess("router.overlap_credit", 0.0, "no worker publishes what it caches")
        out.warn(
            f"router-mode kv: the workers have no {launch.engine_flags.events_flag} that turns events on, so the"
            " router's index stays empty and it balances the load alone; add that flag, or"
            " --no-router-kv-events to the frontend"
        )


def _route_to_workers(out: Translation) -> None:
    """The engine then picks the rank by its load alone, whatever it has been told."""
    out.put("router.dp_aware", False)
    if out.settings.pop("router.affinity", None):
        out.guesses.pop("router.affinity", None)
        out.warn(
            "keeping a conversation on its rank is not modelled behind a router that picks only the worker"
        )


def _trtllm_proxy(launch: Launch, config: Options, out: Translation) -> None:
    """`trtllm-serve disaggregated` sees one address for each server."""
    if "decode" not in launch.servers:
        if "context_servers" in config:
            raise InputError(
                "trtllm-serve disaggregated: no server here has a port of its urls; add --server_role"
            )
        return
    out.check(config, {"conditional_disagg_config": Refused("prefill on decode workers")})
    for role, key in (("prefill", "router.policy"), ("decode", "router.decode_policy")):
        router, ranks = config.table(PROXY_ROLES[role]).table("router"), out.settings[f"{role}.dp"]
        kind = router.take("type", choice(_PROXY_POLICIES), "round_robin")
        if launch.servers[role].workers == 1:
            if key not in out.settings:
                out.guess(key, launch.engine_flags.balancing_policy, "the engine chooses the rank")
            continue
        if kind in ("kv_cache_aware", "conversation"):
            out.guess(key, _PROXY_POLICIES[kind], f"the nearest to {kind}")
        else:
            out.put(
                key,
                "least-tokens"
                if kind != "round_robin" and router.switch("use_tokens")
                else _PROXY_POLICIES[kind],
            )
        if (
            role == "prefill"
            and ranks > 1
            and not (kind == "conversation" and "router.affinity" in out.settings)
        ):
            _route_to_workers(out)


def _gateway(launch: Launch, flags: Options, out: Translation) -> None:
    """sglang-router, and vllm-router, which has the same flags."""
    out.guess("router.policy", "cache-aware", f"the default of {launch.router}")
    out.put("router.policy", flags.take("policy", _parse_policy))
    if logic := flags.take("routing-logic"):
        if (policy := _STACK_POLICIES.get(logic)) is None:
            raise InputError(
                f"routing-logic: {logic} is not modelled; kvsim has {', '.join(_STACK_POLICIES)}"
            )
        out.guess("router.policy", policy, f"the nearest to the production stack's {logic}")
    out.put("router.policy", flags.take("prefill-policy", _parse_policy))
    out.put("router.decode_policy", flags.take("decode-policy", _parse_policy))
    out.copy(flags, "router", _GATEWAY)
    if launch.engine == "sglang" and "decode" in launch.servers:
        _cache_aware_under_pd(flags, out)
    is_aware = flags.switch("dp-aware") or flags.take("intra-node-data-parallel-size", parse_count, 1) > 1
    if not is_aware:
        _without_ranks(launch, out)


def _cache_aware_under_pd(flags: Options, out: Translation) -> None:
    if flags.switch("mini-lb"):
        out.put("router.policy", "random")
    for key in ("router.policy", "router.decode_policy"):
        if out.settings.get(key) == "cache-aware":
            out.guess(key, "random", "cache_aware follows no prefix under P/D")
            out.warn(
                "cache_aware: under P/D, sglang-router 0.3.2 chooses at random, and so does this scenario; for a"
                f" build that has the fix, add --set {key}=cache-aware"
            )


def _without_ranks(launch: Launch, out: Translation) -> None:
    """The router sees one address for each server, and the engine behind it chooses the rank."""
    ranks = {role: _ranks(role, out) for role in launch.servers}
    addresses = {
        role: out.settings[f"{role}.workers"] if launch.is_colaunched else server.workers
        for role, server in launch.servers.items()
    }
    hidden = [role for role in ranks if ranks[role] > addresses[role]]
    if "decode" in ranks:
        out.settings.setdefault("router.decode_policy", out.settings["router.policy"])
    for role in hidden:
        key = "router.decode_policy" if role == "decode" else "router.policy"
        if addresses[role] == 1:
            own = launch.servers[role].flags.peek("load-balance-method")
            policy = launch.engine_flags.balancing_policy if own in _AUTOMATIC else _parse_policy(own)
            out.guess(key, policy, "the router is not DP-aware, so the engine chooses the rank")
        elif out.settings[f"{role}.workers"] == addresses[role]:
            out.put("router.dp_aware", False)
        else:
            raise InputError(
                "several servers of dp-size copies behind a router without --dp-aware is not modelled; add that flag"
            )
    if out.settings.get("router.decode_policy") == out.settings["router.policy"]:
        del out.settings["router.decode_policy"]
