"""The commands in a compose file or in Kubernetes manifests, as a script."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from kvsim.engines.arguments import as_list
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.limits import MAX_RANKS
from kvsim.util.units import parse_whole

_PASSED_OVER = ("initContainers", "metadata", "healthcheck", "exec", "lifecycle", "status", "build")
_NAME = re.compile(r"[A-Za-z_]\w*")


def is_manifest(document: object) -> bool:
    return isinstance(document, Mapping) and (
        {"apiVersion", "kind"} <= document.keys() or isinstance(document.get("services"), Mapping)
    )


def as_script(documents: list[Any]) -> list[str]:
    """One text for each replica of each container."""
    return [text for document in documents for text in _containers(document, 1, {}, "kind" in document)]


def _containers(node: object, replicas: int, outer: dict[str, str], is_kubernetes: bool) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _containers(item, replicas, outer, is_kubernetes)
    if not isinstance(node, Mapping):
        return
    deploy = node["deploy"] if isinstance(node.get("deploy"), Mapping) else {}
    with located("replicas"):
        count = deploy.get("replicas") or node.get("replicas") or node.get("scale")
        replicas = replicas if count is None else parse_whole(count, most=MAX_RANKS)
    variables = outer | _variables(node.get("env") or node.get("envs") or node.get("environment") or [])
    if node.keys().isdisjoint(("command", "args", "entrypoint")):
        # In a LeaderWorkerSet with a leader, the workers are further nodes of its server.
        skipped = (*_PASSED_OVER, *["workerTemplate"] * ("leaderTemplate" in node))
        inner = [item for key, item in node.items() if key not in skipped]
        texts = list(_containers(inner, replicas, variables, is_kubernetes))
        if not texts and node.get("componentType") == "frontend":  # which Dynamo's operator starts by itself
            texts = [_script({"command": "dynamo.frontend"}, variables, is_kubernetes)]
        yield from texts
    else:
        yield from [_script(node, variables, is_kubernetes)] * replicas


def _variables(listed: object) -> dict[str, str]:
    pairs: list[Any] = list(listed.items()) if isinstance(listed, Mapping) else []
    for item in [] if pairs else as_list(listed):
        pairs.append(
            (item.get("name"), item.get("value"))
            if isinstance(item, Mapping)
            else str(item).partition("=")[::2]
        )
    return {name: value for name, value in pairs if isinstance(value, str) and _NAME.fullmatch(str(name))}


def _script(container: Mapping[str, Any], variables: dict[str, str], is_kubernetes: bool) -> str:
    words = [word for key in ("entrypoint", "command", "args") for word in _words(container.get(key), key)]
    if is_kubernetes:
        words = [
            re.sub(r"\$\((\w+)\)", lambda use: variables.get(use[1], f"${use[1]}"), word) for word in words
        ]
    else:
        words = [re.sub(r"\$\{\w+:?-([^{}]*)\}", r"\1", word).replace("$$", "$") for word in words]
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join((*exports, shlex.join([str(container.get("image") or "container"), *words])))


def _words(value: object, key: str) -> list[str]:
    try:
        return (
            shlex.split(re.sub(r"\\\s", " ", value))
            if isinstance(value, str)
            else [str(word) for word in as_list(value or [])]
        )
    except ValueError:
        raise InputError(f"{key}: a quote is not closed") from None
