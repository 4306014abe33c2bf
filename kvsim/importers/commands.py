"""Reads command lines: the servers, and the router, store and benchmark that were started beside them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsim.engines.arguments import (
    Options,
    Server,
)
from kvsim.importers.launch import (
    OTHER_ENGINES,
    Launch,
    engine_named,
    importable_engines,
    parse_concurrencies,
    read_workload,
)
from kvsim.importers.shell import Command, parse_flags, split_commands
from kvsim.importers.yaml import read_yaml
from kvsim.util.errors import InputError
from kvsim.util.fields import fold, located
from kvsim.util.limits import MAX_NESTING

# The last word of each pattern is the last before the program's own arguments.
_ROUTERS = {
    "dynamo": r"dynamo\.frontend",
    "sglang-router": r"sglang_router\.launch_router",
    "vllm-router": r"vllm-router",
}
_COMPANIONS = {"store": r"lmcache server|mooncake_master", "benchmark": r"aiperf profile"}
_NOT_STARTING = ("echo", "printf", "pip", "pkill", "grep")
_DOCKER_CHORES = ("pull", "push", "tag", "build", "save", "inspect", "rmi")
_SHELLS = ("sh", "bash", "zsh")
# Flags in which the workers of one role differ.
_ADDRESSES = re.compile(r"port$|host$|addr|endpoint|gpuid|eventsconfig|device$")
_JSON_ADDRESS = re.compile(r'"[\w.]*(port|host|ip|engine_id)" *: *("[^"]*"|\d+)')
_UNEXPANDED = re.compile(r"\$(\{\w+\[[@*]\]\}|\{?[@*]\}?)")


@dataclass(frozen=True)
class _Program:
    kind: str
    flags: dict[str, Any]
    command: Command

    @property
    def is_server(self) -> bool:
        return self.kind not in _ROUTERS | _COMPANIONS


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
    pattern = rf"[\w./-]+/({'|'.join(importable_engines())})[\w-]*:\S+"
    return [word for word in words if re.fullmatch(pattern, word)]


def has_server(text: str) -> bool:
    return _find_program(re.sub("['\"]", " ", text), _server_commands()) is not None


def read_commands(text: str, folder: Path, beside: Mapping[str, str]) -> Launch:
    """`beside` holds the texts of other files or containers of the same run, by name.

    `folder` is where relative paths start.
    """
    programs = list(_programs(text, folder, {}))
    for name, other in beside.items():
        with located(name):
            programs += _programs(other, folder, {})
    servers = [each for each in programs if each.is_server and not _is_further_node(each.flags)]
    engines = {engine_named(each.kind) for each in servers}
    if len(engines) != 1:
        raise InputError("expected the `vllm serve` or the `sglang` commands of one deployment")
    launch = Launch(engines.pop(), folder=folder)
    servers = [_without_router(each, launch) for each in servers]
    _read_servers(servers, launch)
    for program in programs:
        if not program.is_server:
            _read_companion(program, launch)
    return launch


def _without_router(program: _Program, launch: Launch) -> _Program:
    """`sglang_router.launch_server` starts a router too, whose flags begin with `router-`."""
    if "sglang_router.launch_server" not in program.command.words:
        return program
    own = {
        name[len("router-") :]: value
        for name, value in program.flags.items()
        if fold(name).startswith("router")
    }
    _read_companion(_Program("sglang-router", own, program.command), launch)
    launch.is_colaunched = True
    return replace(
        program, flags={k: v for k, v in program.flags.items() if not fold(k).startswith("router")}
    )


def _shell_script(words: list[str]) -> str | None:
    """The text that `bash -c` is given."""
    shell = next((at for at, word in enumerate(words) if word.rpartition("/")[2] in _SHELLS), len(words))
    option = next(
        (at for at in range(shell + 1, len(words) - 1) if re.fullmatch("-[a-z]*c", words[at])), None
    )
    return None if option is None else words[option + 1]


def _programs(text: str, folder: Path, inherited: Mapping[str, str], depth: int = 0) -> Iterator[_Program]:
    servers = _server_commands()
    for command in split_commands(text, inherited):
        if depth < MAX_NESTING and (script := _shell_script(command.words)):
            images = _images(command.words)
            for inner in _programs(script, folder, command.variables, depth + 1):
                yield replace(inner, command=replace(inner.command, words=[*inner.command.words, *images]))
            continue
        # One word stands for each, so that spaces inside quotes neither match nor shift the count.
        line = " ".join(re.sub(r"\s", "_", word) or "_" for word in command.words)
        found = _find_program(line, servers | _ROUTERS | _COMPANIONS)
        is_chore = any(f"{tool} {verb} " in line for tool in ("docker", "podman") for verb in _DOCKER_CHORES)
        if found and command.words[0] not in _NOT_STARTING and not is_chore:
            kind, end = found
            arguments = command.words[line.count(" ", 0, end) + 1 :]
            with located(f"line {command.line}"):
                flags = (
                    _server_flags(kind, arguments, folder) if kind in servers else parse_flags(arguments)[0]
                )
            yield _Program(kind, flags, command)
        elif command.words[0].startswith("--"):
            raise InputError(f"line {command.line}: starts with a flag; end the line before it with \\")


def _server_flags(engine: str, arguments: list[str], folder: Path) -> dict[str, Any]:
    flags, leading = parse_flags(arguments)
    values = [leading, *(value for value in flags.values() if isinstance(value, list))]
    hidden = [word for words in values for word in words[1:] if word.startswith("$")]
    if hidden := hidden + list(filter(_UNEXPANDED.fullmatch, arguments)):
        raise InputError(f"{hidden[0]} may hold flags, and its value is not known here; write it out")
    if leading[1:]:
        raise InputError(f"{leading[1]!r} is neither the model nor a flag; begin flags with --")
    flags = _spelled_out(engine, flags)
    if leading:
        flags["model"] = leading[0]
    if "config" in flags:
        given = set(map(fold, flags))
        config = _spelled_out(engine, read_yaml(folder / str(flags.pop("config"))))
        flags |= {name: value for name, value in config.items() if fold(name) not in given}
    return flags


def _spelled_out(engine: str, flags: dict[str, Any]) -> dict[str, Any]:
    known = importable_engines().get(engine)
    return {known.full_name(name): value for name, value in flags.items()} if known else flags


def _is_further_node(flags: Mapping[str, Any]) -> bool:
    options = Options(flags)
    return "headless" in options or bool(re.fullmatch(r"[1-9]\d*", str(options.peek("node-rank"))))


def _role(flags: Options) -> str:
    mode = flags.take("disaggregation-mode")
    if mode in ("prefill", "decode"):
        return mode
    if flags.switch("is-prefill-worker"):
        return "prefill"
    kv_role = flags.table("kv-transfer-config").peek("kv_role")
    return {"kv_producer": "prefill", "kv_consumer": "decode"}.get(str(kv_role), "serving")


def _read_servers(programs: list[_Program], launch: Launch) -> None:
    first_of_role: dict[str, _Program] = {}
    for program in programs:
        flags, variables = Options(program.flags), Options(program.command.variables, "environment")
        role = _role(flags)
        first = first_of_role.setdefault(role, program)
        if first is program:
            launch.servers[role] = Server(flags, (variables,))
            launch.sources += [flags, variables]
            launch.warnings += (
                f"{word} is not set here; any flags that it holds are missed"
                for word in program.flags.values()
                if str(word).startswith("$")
            )
            launch.builds += _images(program.command.words)
        elif _without_addresses(first.flags) == _without_addresses(program.flags):
            launch.servers[role].workers += 1
        else:
            raise InputError(
                f"lines {first.command.line} and {program.command.line} start servers with different flags,"
                " and workers of one role must be alike; import one at a time"
            )
    servers = launch.servers
    if set(servers) in ({"prefill", "serving"}, {"decode", "serving"}):
        servers["decode" if "prefill" in servers else "prefill"] = servers.pop("serving")
    if set(servers) not in ({"serving"}, {"prefill", "decode"}):
        raise InputError("P/D needs its prefill and its decode commands, and no others, in one file")
    launch.servers = {role: servers[role] for role in ("serving", "prefill", "decode") if role in servers}


def _without_addresses(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        fold(name): _JSON_ADDRESS.sub("", str(value))
        for name, value in flags.items()
        if not _ADDRESSES.search(fold(name))
    }


def _read_companion(program: _Program, launch: Launch) -> None:
    launch.sources.append(flags := Options(program.flags, program.kind))
    if program.kind in _ROUTERS:
        launch.router, launch.router_options = (
            program.kind,
            Server(flags, (Options(program.command.variables),)),
        )
    elif program.kind == "store":
        launch.store_flags = flags
        launch.store_servers += 1
    else:
        launch.concurrencies += flags.take("concurrency", parse_concurrencies, ())
        read_workload(flags, launch)
