"""Reads command lines: the servers, and the router, store and benchmark that were started beside them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from kvsim.catalog.lookup import GPUS
from kvsim.engines.arguments import (
    Options,
    Server,
    as_list,
)
from kvsim.importers.docker import docker_verb, read_run
from kvsim.importers.files import Files
from kvsim.importers.launch import (
    OTHER_ENGINES,
    Balancer,
    Launch,
    Script,
    engine_named,
    importable_engines,
    parse_concurrencies,
    read_workload,
)
from kvsim.importers.routers import PROXY_ROLES, TRTLLM_PROXY
from kvsim.importers.shell import COLOUR, Budget, Command, Shell, parse_flags
from kvsim.util.errors import InputError
from kvsim.util.fields import fold, located

# The last word of each pattern is the last before the program's own arguments.
_ROUTERS = {
    "dynamo": r"dynamo\.frontend",
    TRTLLM_PROXY: r"trtllm-serve disaggregated",
    "sglang-router": r"sglang_router\.launch_router"
    r"|(sglang-router|sgl-model-gateway|smg|amg)([:@]\S+)?( launch)?(?= -)",
    "vllm-router": r"(vllm-router|lmstack-router)([:@]\S+)?(?= -|$)|vllm_router\.(launch_router|app)",
}
_COMPANIONS = {
    "store": r"lmcache server|lmcache\.v1\.multiprocess\.(http_)?server|mooncake_master",
    "benchmark": r"aiperf profile",
}
_COLAUNCHER = re.compile(r"(?<![\w-])(sglang-router|smg|amg) server\b")
_NOT_STARTING = ("echo", "printf", "pip", "pkill", "grep", "pgrep", "which")
_FILE_TOOLS = ("cat", "tee", "chmod", "cp", "mv", "rm", "ls", "scp")
_STARTING_VERBS = ("run", "create", "exec")
_SHELLS = ("sh", "bash", "zsh")
_RELAYS = ("ssh", "tmux")  # which hand a quoted command to another shell
_MOST_SCRIPT_DEPTH = 16
# Images whose tag is the release of something else than the engine inside.
_REPACKAGED = re.compile(r"-runtime:|-router:|(^|/)(lmcache|rhaiis|nvidia|llm-d)/")
_VLLM_IMAGE = re.compile(r"(^|/)(vllm|llm-d-cuda)(?![\w-]*router)[\w.-]*([:@]|$)")
_TRTLLM_IMAGE = re.compile(r"[\w.:/#-]+/tensorrt-llm/release:\S+")
_PORT_FLAG = re.compile(r"--(prefill|decode)(?:e?r)?(?:[-_](?:ports?|urls?))?(?:=(.*))?")
_BALANCER = Balancer("round-robin", "several servers start, and no router; this is a plain load balancer's")
# Flags in which the workers of one role differ.
_ADDRESSES = re.compile(r"port$|host$|addr|endpoint|gpuid|eventsconfig|device$")
_JSON_ADDRESS = re.compile(r'"[\w.]*(port|host|ip|engine_id)" *: *("[^"]*"|\d+)')
_TIER_SIZE = re.compile(r"^(LMCACHE|MOONCAKE)_.*SIZE$")
_UNEXPANDED = re.compile(r"\$(\{\w+\[[@*]\]\}|\{?[@*]\}?)")


@dataclass(frozen=True)
class _Program:
    kind: str  # empty for a command that kvsim does not know
    flags: dict[str, Any]
    command: Command
    script: Script

    @property
    def is_server(self) -> bool:
        return self.kind not in (*_ROUTERS, *_COMPANIONS, "")

    @property
    def place(self) -> str:
        return self.script.name or f"line {self.command.line}"


def _server_commands() -> dict[str, str]:
    engines = {name: flags.command for name, flags in importable_engines().items()}
    return engines | {name: each.command for name, each in OTHER_ENGINES.items() if name not in engines}


def _find_program(line: str, commands: Mapping[str, str]) -> tuple[str, int] | None:
    """The first kind of program that the line starts, and where its arguments begin."""
    for kind, pattern in commands.items():
        if match := re.search(rf"(?:^|(?<=[\s/]))(?:{pattern})(?=\s|$)", line):
            return kind, match.end()
    return None


def _images(words: list[str]) -> list[str]:
    pattern = rf"[\w.:/-]+/({'|'.join(importable_engines())})[\w-]*:\S+"
    images = [word for word in words if re.fullmatch(pattern, word)]
    images = [image.replace(":", " ") if _REPACKAGED.search(image) else image for image in images]
    return images + list(filter(_TRTLLM_IMAGE.fullmatch, words))


def has_server(text: str) -> bool:
    line = _COLAUNCHER.sub("sglang_router.launch_server", re.sub(r"['\"]|\\\n", " ", COLOUR.sub("", text)))
    is_in_image = bool(re.search(r"\b(docker|podman|nerdctl) +run\b", line)) and "vllm" in line
    return is_in_image or _find_program(re.sub(r"\s+", " ", line), _server_commands()) is not None


def read_commands(scripts: Sequence[Script], selector: str = "") -> Launch:
    """Of the files or containers of one run. `selector` names the one whose servers count."""
    budget, programs = Budget(), list[_Program]()
    for script in scripts:
        if script.copies:
            with located(script.name) if script.name else nullcontext():
                programs += _programs(script, Shell({}, script.files, budget).commands(script.text), budget)
    servers = _chosen(
        [each for each in programs if each.is_server and not _is_further_node(each.flags)], selector
    )
    if not (servers := _without_alternatives(servers)):
        raise InputError("starts no server in a way that kvsim can follow; give the server's own command")
    engines = {engine_named(each.kind) for each in servers}
    if len(engines) != 1:
        raise InputError(f"expected the commands of one deployment, of one engine{_choices(servers)}")
    first = servers[0].script
    launch = Launch(engines.pop(), gpu=GPUS.match(first.gpu), balancer=_BALANCER, files=first.files)
    missed = dict.fromkeys(name for each in servers for name in each.script.files.missed)
    launch.warnings += (f"{name} is not here; any variables that it sets are missed" for name in missed)
    servers = [_without_router(each, launch) for each in servers]
    _read_servers(servers, _roles_by_address(programs), launch)
    for program in programs:
        if program.kind and not program.is_server and (first.is_optional or not program.script.is_optional):
            _read_companion(program, launch)
    return launch


def _chosen(servers: list[_Program], selector: str) -> list[_Program]:
    if not selector:
        return [each for each in servers if not each.script.is_optional] or servers
    chosen = [
        each
        for each in servers
        if any(fnmatchcase(name, selector) for name in (each.script.name, *each.script.aliases))
    ]
    if not chosen:
        raise InputError(f"no server is named {selector}{_choices(servers)}")
    return chosen


def _without_alternatives(servers: list[_Program]) -> list[_Program]:
    """The same server in another branch of an `if` or a `case`, or after `||`, is not a second worker."""
    kept: list[_Program] = []
    alike: dict[str, list[Command]] = {}
    for each in servers:
        earlier = alike.setdefault(repr((each.flags, each.command.placement)), [])
        if not any(map(each.command.excludes, earlier[:1] + earlier[-1:])):
            earlier.append(each.command)
            kept.append(each)
    return kept


def _choices(servers: list[_Program]) -> str:
    names = list(dict.fromkeys(each.script.name for each in servers if each.script.name))
    return f"; to choose, end the file's name with :{' or :'.join(names[:8])}" if names else ""


def _without_router(program: _Program, launch: Launch) -> _Program:
    """`sglang_router.launch_server` starts a router too, whose flags begin with `router-`."""
    if "sglang_router.launch_server" not in program.command.words:
        return program
    own = {
        name[len("router-") :]: value
        for name, value in program.flags.items()
        if fold(name).startswith("router")
    }
    _read_companion(replace(program, kind="sglang-router", flags=own), launch)
    launch.is_colaunched = True
    return replace(
        program, flags={k: v for k, v in program.flags.items() if not fold(k).startswith("router")}
    )


def _shell_script(words: list[str], files: Files) -> tuple[str, list[str]] | None:
    """The text that `bash -c` or `ssh` is given, or that of a script which is at hand; and its arguments."""
    if words[0] in _RELAYS and (quoted := next((each for each in words if has_server(each)), "")).count(" "):
        return quoted, []
    shell = next((at for at, word in enumerate(words) if word.rpartition("/")[2] in _SHELLS), len(words))
    for at in range(shell + 1, len(words) - 1):
        if re.fullmatch("-[a-z]*c", words[at]):
            at += words[at + 1] == "--" and at + 2 < len(words)
            return words[at + 1], words[at + 3 :]
    for at, word in enumerate(takewhile(lambda word: not word.startswith("--"), words)):
        if word.endswith(".sh") and words[0] not in _FILE_TOOLS and (text := files.text(word)):
            return text, words[at + 1 :]
    return None


def _in_container(command: Command, files: Files) -> Command | None:
    """Without docker's own options. None if it starts nothing, as `docker pull` does not."""
    verb, at = docker_verb(command.words) or ("", 0)
    if verb not in ("run", "create"):
        return command if verb in ("", *_STARTING_VERBS) else None
    run = read_run(command.words[at:], files)
    image, *words = run.words
    # Such an image's entry point is `vllm serve`, so its arguments begin with a flag or the model.
    if (
        _VLLM_IMAGE.search(image)
        and words
        and re.match(r"--|/?[\w.-]+/(?!.*(bin/|\.sh$|\.py$))", words[0])
        and not words[0].startswith(("/bin/", "/usr/"))
    ):
        words = ["vllm", "serve", *words]
    return replace(command, words=[image, *words], variables=command.variables | run.variables)


def _programs(
    script: Script, commands: Iterable[Command], budget: Budget, depth: int = 0
) -> Iterator[_Program]:
    servers = _server_commands()
    for written in commands:
        with located(f"line {written.line}") if not (script.name or depth) else nullcontext():
            if written.words[0] in _NOT_STARTING or not (command := _in_container(written, script.files)):
                continue
            if depth < _MOST_SCRIPT_DEPTH and (called := _shell_script(command.words, script.files)):
                shell = Shell(command.variables, script.files, budget, called[1] or None)
                for inner in _programs(script, shell.commands(called[0]), budget, depth + 1):
                    words = [*inner.command.words, *command.words]  # for the image
                    is_uncounted = inner.command.is_uncounted or command.is_uncounted
                    branches = {**command.branches, **inner.command.branches}
                    whole = replace(inner.command, words=words, is_uncounted=is_uncounted, branches=branches)
                    yield replace(inner, command=whole)
                continue
            # One word stands for each, so that spaces inside quotes neither match nor shift the count.
            line = " ".join(re.sub(r"\s", "_", word) or "_" for word in command.words)
            line = _COLAUNCHER.sub("_ sglang_router.launch_server", line)
            if "sglang_router.launch_server" in line:
                command = replace(command, words=[*command.words, "sglang_router.launch_server"])
            kind, end = _find_program(line, servers | _ROUTERS | _COMPANIONS) or ("", 0)
            arguments = command.words[line.count(" ", 0, end) + 1 : line.count(" ") + 1]
            if kind in servers and command.is_uncounted:
                raise InputError("a loop starts this server an unknown number of times; write its values out")
            if not kind and command.words[0].startswith("--"):
                raise InputError("starts with a flag; end the line before it with \\")
            flags = (
                _server_flags(kind, arguments, script.files) if kind in servers else parse_flags(arguments)[0]
            )
            if kind == TRTLLM_PROXY and (name := Options(flags).take("c config config_file")):
                flags = script.files.yaml(name)
        yield _Program(kind, flags, command, script)


def _server_flags(engine: str, arguments: list[str], files: Files) -> dict[str, Any]:
    flags, leading = parse_flags(arguments)
    values = [leading, *(value for value in flags.values() if isinstance(value, list))]
    hidden = [word for words in values for word in words[1:] if word.startswith("$")]
    if hidden := hidden + list(filter(_UNEXPANDED.fullmatch, arguments)):
        raise InputError(f"{hidden[0]} may hold flags, and its value is not known here; write it out")
    if leading[1:]:
        raise InputError(f"{leading[1]!r} is neither the model nor a flag; begin flags with --")
    if not (known := importable_engines().get(engine)):
        return flags
    flags = {known.full_name(name): value for name, value in flags.items()}
    return known.with_config(flags | ({"model": leading[0]} if leading else {}), files.yaml)


def _is_further_node(flags: Mapping[str, Any]) -> bool:
    options = Options(flags)
    ranks = map(options.peek, ("node-rank", "data-parallel-rank", "data-parallel-start-rank"))
    return "headless" in options or any(re.fullmatch(r"[1-9]\d*", str(rank)) for rank in ranks)


def _workers(program: _Program) -> int:
    """Replicas that find their own node rank, as a StatefulSet's do, are the nodes of fewer servers."""
    options, copies = Options(program.flags), program.script.copies
    nodes = str(options.peek("nnodes"))
    is_spread = nodes.isdecimal() and not str(options.peek("node-rank") or 0).isdecimal()
    return max(copies // max(int(nodes), 1), 1) if is_spread else copies


def _proxy_urls(config: Options, role: str) -> list[str]:
    return [str(url) for url in config.table(PROXY_ROLES[role]).take("urls", as_list, [])]


def _roles_by_address(programs: list[_Program]) -> dict[tuple[str, str], str]:
    """The hosts and ports that a proxy is told are for prefill or for decode. Either may be empty."""
    roles = {}
    for program in (each for each in programs if not each.is_server):
        role, words = "", program.command.words
        if program.kind == TRTLLM_PROXY:
            words = [
                word
                for side in PROXY_ROLES
                for word in (f"--{side}", *_proxy_urls(Options(program.flags), side))
            ]
        for word in words:
            if word.startswith("-"):
                role, word = flag.groups("") if (flag := _PORT_FLAG.fullmatch(word)) else ("", "")
            if role and (address := re.fullmatch(r"(?:\w+://)?(?:([\w.-]+):)?(\d+)/?", word)):
                roles[address[1] or "", address[2]] = role
    return roles


def _labelled_role(program: _Program, roles: Mapping[tuple[str, str], str]) -> str:
    """With `kv_both`, only its label or the proxy says which side a server is on."""
    flags = Options(program.flags)
    if "kv-transfer-config" not in flags and "cache_transceiver_config" not in flags:
        return "serving"
    by_host = {role for (host, _), role in roles.items() if host and host == program.script.name}
    by_port = {role for (_, port), role in roles.items() if port == str(flags.peek("port") or 8000)}
    found = {program.script.role} - {""} or by_host or by_port
    return found.pop() if len(found) == 1 else "serving"


def _role(flags: Options) -> str:
    mode = flags.take("disaggregation-mode")
    if mode in ("prefill", "decode"):
        return mode
    if flags.switch("is-prefill-worker"):
        return "prefill"
    kv_role = flags.table("kv-transfer-config").peek("kv_role")
    return {"kv_producer": "prefill", "kv_consumer": "decode"}.get(str(kv_role), "serving")


def _read_servers(programs: list[_Program], roles: Mapping[tuple[str, str], str], launch: Launch) -> None:
    first_of_role: dict[str, _Program] = {}
    for program in programs:
        flags, variables = Options(program.flags), Options(program.command.variables, "environment")
        if (role := launch.engine_flags.role_of(flags) or _role(flags)) == "serving":
            role = _labelled_role(program, roles)
        first = first_of_role.setdefault(role, program)
        if first is program:
            launch.servers[role] = Server(flags, (variables,), _workers(program))
            launch.sources += [flags, variables]
            launch.warnings += (
                f"{word} is not set here; any flags that it holds are missed"
                for word in program.flags.values()
                if str(word).startswith("$")
            )
            launch.builds += _images(program.command.words)
        elif _setup(first) == _setup(program):
            launch.servers[role].workers += _workers(program)
        else:
            raise InputError(
                f"{_both(first, program)} start servers with different flags or tier sizes, and workers of one"
                f" role must be alike{_choices(programs) or '; import one at a time'}"
            )
    servers = launch.servers
    if set(servers) in ({"prefill", "serving"}, {"decode", "serving"}):
        servers["decode" if "prefill" in servers else "prefill"] = servers.pop("serving")
    if set(servers) not in ({"serving"}, {"prefill", "decode"}):
        raise InputError("P/D needs its prefill and its decode commands, and no others, in one file")
    launch.servers = {role: servers[role] for role in ("serving", "prefill", "decode") if role in servers}


def _both(first: _Program, second: _Program) -> str:
    if first.script.name != second.script.name:
        return f"{first.place} and {second.place}"
    return f"lines {first.command.line} and {second.command.line}"


def _setup(program: _Program) -> dict[str, Any]:
    """What workers of one role have in common."""
    sizes = {name: value for name, value in program.command.variables.items() if _TIER_SIZE.search(name)}
    return {
        fold(name): _JSON_ADDRESS.sub("", str(value))
        for name, value in (program.flags | sizes).items()
        if not _ADDRESSES.search(fold(name))
    }


def _count_listed_workers(router: Options, launch: Launch) -> None:
    """A command may be shown once, and be run on each of the machines that the router lists."""
    listed = as_list(router.peek("worker-urls") or router.peek("static-backends") or [])
    counts = {"serving": len({url for each in listed for url in str(each).split(",") if "://" in url})}
    for role, count in (counts | {role: len({*_proxy_urls(router, role)}) for role in PROXY_ROLES}).items():
        if (server := launch.servers.get(role)) and count > server.workers:
            launch.warnings.append(
                f"the router lists {count} workers, and {server.workers} start here; the others are taken to be alike"
            )
            server.workers = count


def _read_companion(program: _Program, launch: Launch) -> None:
    launch.sources.append(flags := Options(program.flags, program.kind))
    if program.kind in _ROUTERS:
        launch.router, launch.router_options = (
            program.kind,
            Server(flags, (Options(program.command.variables),)),
        )
        _count_listed_workers(flags, launch)
    elif program.kind == "store":
        launch.store_flags = flags
        launch.store_servers += program.script.copies
    else:
        launch.concurrencies += flags.take("concurrency", parse_concurrencies, ())
        read_workload(flags, launch)
