"""The containers of a compose file or of Kubernetes manifests, each as a script."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from kvsim.engines.arguments import as_list
from kvsim.importers.docker import add_mount, read_variables
from kvsim.importers.files import Files
from kvsim.importers.launch import Balancer, Script
from kvsim.importers.shell import check_length
from kvsim.util.errors import InputError
from kvsim.util.fields import fold, located
from kvsim.util.limits import MAX_EXTENDS_DEPTH, MAX_RANKS
from kvsim.util.units import parse_whole

_PASSED_OVER = ("metadata", "lifecycle", "status", "livenessProbe", "readinessProbe", "startupProbe")
_NAME = re.compile(r"[A-Za-z_]\w*")
_INTERPOLATION = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?[-+?])((?:[^{}]|\{[^{}]*\})*))?\})")
_ROLE_LABEL = re.compile(r"(^|[/.-])(role|component|component-type)$")
_GPU_LABEL = re.compile(r"gpu\.product$|accelerator$|gpu-name$|gpu\.nvidia\.com/(class|model)$")
_ROLES = ("prefill", "decode")


@dataclass
class Manifest:
    scripts: list[Script]
    balancer: Balancer | None = None
    warnings: list[str] = field(default_factory=list)


def is_manifest(document: object) -> bool:
    return isinstance(document, Mapping) and (
        {"apiVersion", "kind"} <= document.keys() or isinstance(document.get("services"), Mapping)
    )


def read_manifest(documents: list[Any], folder: Path, selector: str = "") -> Manifest:
    if "kind" in documents[0]:
        return _Kubernetes(documents, folder).read()
    return Manifest([script for each in documents for script in _compose(each, folder, selector)])


def _table(node: object, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node if isinstance(node, Mapping) else {}


def _tables(node: object) -> list[Mapping[str, Any]]:
    return [each for each in as_list(node) if isinstance(each, Mapping)]


def _count(value: object, default: int) -> int:
    with located("replicas"):
        return default if value is None else parse_whole(value, most=MAX_RANKS)


def _filled(parts: Iterable[str]) -> str:
    """Joins a value with its variables filled in."""
    pieces, length = [], 0
    for part in parts:
        check_length(length := length + len(part))
        pieces.append(part)
    return "".join(pieces)


def _words(value: object, key: str) -> list[str]:
    try:
        if isinstance(value, str):
            return shlex.split(re.sub(r"\\\s", " ", value))
        items = [str(item) for item in as_list(value or []) if item is not None]
        # A flag and its value are often written as one item.
        return [
            word
            for item in items
            for word in (shlex.split(item) if re.match(r"--[\w.-]+\s", item) else [item])
        ]
    except ValueError:
        raise InputError(f"{key}: a quote is not closed") from None


def _text(image: object, words: list[str], variables: Mapping[str, Any]) -> str:
    """As the `docker run` that would start it."""
    known = {
        name: value for name, value in variables.items() if isinstance(value, str) and _NAME.fullmatch(name)
    }
    exports = [f"export {name}={shlex.quote(value)}" for name, value in known.items()]
    return "\n".join((*exports, shlex.join(["docker", "run", str(image or "container"), *words])))


def _interpolated(node: Any, variables: Mapping[str, str]) -> Any:
    """A variable that is neither in .env nor has a default stays as it is written."""

    def value(use: re.Match[str]) -> str:
        if use[0] == "$$":
            return "$"
        given, operator = variables.get(use[1] or use[2]), use[3] or ""
        is_set = bool(given) if operator.startswith(":") else given is not None
        if operator.endswith("+"):
            return _interpolated(use[4], variables) if is_set else ""
        if operator.endswith("-") and not is_set:
            return _interpolated(use[4], variables)
        return f"${{{use[1] or use[2]}}}" if given is None else given

    if isinstance(node, Mapping):
        return {key: _interpolated(item, variables) for key, item in node.items()}
    if isinstance(node, list):
        return [_interpolated(item, variables) for item in node]
    if not isinstance(node, str):
        return node
    texts = _INTERPOLATION.split(node)[:: _INTERPOLATION.groups + 1]
    values = chain(map(value, _INTERPOLATION.finditer(node)), [""])
    return _filled(chain.from_iterable(zip(texts, values, strict=True)))


def _environment(service: Mapping[str, Any]) -> dict[str, Any]:
    listed = service.get("environment") or []
    if isinstance(listed, Mapping):
        return dict(listed)
    return dict(str(item).split("=", 1) for item in as_list(listed) if "=" in str(item))


def _extended(name: str, services: Mapping[str, Any], files: Files, depth: int = 0) -> Mapping[str, Any]:
    service = _table(services, name)
    if not (base := service.get("extends")):
        return service
    if isinstance(base, Mapping):
        services = _table(files.yaml(str(base["file"])), "services") if base.get("file") else services
        base = base.get("service")
    if str(base) not in services or depth > MAX_EXTENDS_DEPTH:
        raise InputError(f"extends: {base} is no service, or extends itself")
    parent = _extended(str(base), services, files, depth + 1)
    return {**parent, **service, "environment": _environment(parent) | _environment(service)}


def _compose(document: Mapping[str, Any], folder: Path, selector: str) -> Iterator[Script]:
    dotenv, services = read_variables(Files(folder), ".env", is_optional=True), _table(document, "services")
    profiles = {selector, *dotenv.get("COMPOSE_PROFILES", "").split(",")}
    for name in services:
        with located(name):
            service = _interpolated(_extended(name, services, Files(folder)), dotenv)
            own = set(map(str, as_list(service.get("profiles") or [])))
            copies = _count(_table(service, "deploy").get("replicas") or service.get("scale"), 1)
            script = compose_script(name, service, Files(folder), _table(document, "configs"))
        is_started = not own or name == selector or not own.isdisjoint(profiles)
        yield replace(script, copies=copies, is_optional=not is_started, aliases=tuple(own))


def compose_script(name: str, service: Mapping[str, Any], files: Files, configs: Mapping[str, Any]) -> Script:
    variables: dict[str, Any] = {}
    for each in as_list(service.get("env_file") or []):
        path, is_required = (
            (each.get("path"), each.get("required")) if isinstance(each, Mapping) else (each, "")
        )
        variables |= read_variables(files, str(path), is_optional=is_required == "false")
    for each in as_list(service.get("volumes") or []):
        add_mount(
            files, f"{each.get('source')}:{each.get('target')}" if isinstance(each, Mapping) else str(each)
        )
    for each in _tables(service.get("configs")):
        config = _table(configs, str(each.get("source")))
        if isinstance(content := config.get("content"), str):
            files.written[str(each.get("target"))] = content
        else:
            add_mount(files, f"{config.get('file')}:{each.get('target')}")
    words = [word for key in ("entrypoint", "command") for word in _words(service.get(key), key)]
    return Script(name, _text(service.get("image"), words, variables | _environment(service)), files)


@dataclass(frozen=True)
class _Pod:
    """What a container takes from the objects around it."""

    name: str
    kind: str
    replicas: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)
    volumes: tuple[Mapping[str, Any], ...] = ()
    role: str = ""
    gpu: str = ""


class _Kubernetes:
    def __init__(self, documents: list[Any], folder: Path) -> None:
        listed = [item for each in documents for item in _tables(each.get("items", each))]
        names = {(each.get("kind"), self._name(each)) for each in listed if isinstance(each.get("kind"), str)}
        # A dump of a cluster has a Deployment's ReplicaSets and Pods too.
        self._objects = [
            each
            for each in listed
            if not any(
                (str(owner.get("kind")), str(owner.get("name"))) in names
                or (
                    owner.get("kind") == "ReplicaSet"
                    and ("Deployment", str(owner.get("name")).rpartition("-")[0]) in names
                )
                for owner in _tables(_table(each, "metadata").get("ownerReferences"))
            )
        ]
        self._config_maps = {self._name(each): _table(each, "data") for each in self._of_kind("ConfigMap")}
        self._folder = folder

    @staticmethod
    def _name(node: Mapping[str, Any]) -> str:
        return str(_table(node, "metadata").get("name") or node.get("kind"))

    def _of_kind(self, *kinds: str) -> list[Mapping[str, Any]]:
        return [each for each in self._objects if each.get("kind") in kinds]

    def read(self) -> Manifest:
        manifest = Manifest([], Balancer("random", "a Kubernetes Service picks any pod"))
        if self._of_kind("InferencePool", "EndpointPickerConfig"):
            manifest.balancer = Balancer("cache-aware", "the nearest to an endpoint picker")
            manifest.warnings.append("InferencePool: the endpoint picker's scorers are not modelled")
        least = {}
        for scaler in self._of_kind("HorizontalPodAutoscaler", "ScaledObject"):
            spec = _table(scaler, "spec")
            target = str(_table(spec, "scaleTargetRef").get("name"))
            least[target] = _count(spec.get("minReplicas") or spec.get("minReplicaCount"), 1)
            manifest.warnings.append(
                f"{target}: autoscaling is not modelled; it runs with its starting replicas"
            )
        for each in self._objects:
            pod = _Pod(self._name(each), str(each.get("kind")))
            if pod.kind == "DaemonSet":
                manifest.warnings.append(
                    f"{pod.name}: a DaemonSet has a pod on each node, and counts once here"
                )
            with located(pod.name):
                manifest.scripts += (
                    replace(script, copies=max(script.copies, least.get(pod.name, 0)))
                    for script in self._containers(each.get("spec"), pod)
                )
        if self._of_kind("DynamoGraphDeployment") and not any(
            "frontend" in each.text for each in manifest.scripts
        ):
            manifest.warnings.append("no service has componentType: frontend, so Dynamo's router is left out")
        return manifest

    def _containers(self, node: object, pod: _Pod) -> Iterator[Script]:
        for item in node if isinstance(node, list) else ():
            yield from self._containers(item, pod)
        if not isinstance(node, Mapping):
            return
        pod = self._within(node, pod)
        if not node.keys().isdisjoint(("command", "args")):
            yield self._script(node, pod)
            return
        # In a LeaderWorkerSet with a leader, the workers are further nodes of its server.
        skipped = (*_PASSED_OVER, *["workerTemplate"] * ("leaderTemplate" in node))
        scripts: list[Script] = []
        for key, item in node.items():
            if key == "initContainers":  # of which a sidecar keeps running
                item = [each for each in _tables(item) if each.get("restartPolicy") == "Always"]
            if key not in skipped:
                scripts += self._containers(item, pod)
        if not scripts and fold(str(node.get("componentType") or node.get("type"))) == "frontend":
            scripts = [self._script({"command": "dynamo.frontend"}, self._with_variables(node, pod))]
        yield from scripts

    def _with_variables(self, node: object, pod: _Pod) -> _Pod:
        """From anywhere inside a frontend that Dynamo's operator starts by itself."""
        if isinstance(node, Mapping):
            pod = replace(pod, variables=self._variables(node, pod.variables))
        for item in node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ():
            pod = self._with_variables(item, pod)
        return pod

    def _within(self, node: Mapping[str, Any], pod: _Pod) -> _Pod:
        count = next(filter(None, map(node.get, ("replicas", "parallelism", "minReplicas"))), None)
        variables = self._variables(node, pod.variables)
        if "workerTemplate" in node:
            variables = {"LWS_WORKER_INDEX": "0", "LWS_GROUP_SIZE": str(node.get("size") or 1), **variables}
        labels = _table(node, "metadata", "labels")
        roles = [value for name, value in labels.items() if _ROLE_LABEL.search(name)]
        roles += map(node.get, ("subComponentType", "componentType", "type"))
        gpus = (value for name, value in _table(node, "nodeSelector").items() if _GPU_LABEL.search(name))
        return replace(
            pod,
            replicas=pod.replicas if isinstance(count, Mapping) else _count(count, pod.replicas),
            variables=variables,
            volumes=(*pod.volumes, *_tables(node.get("volumes"))),
            role=next((role for role in map(fold, map(str, roles)) if role in _ROLES), pod.role),
            gpu=str(next(gpus, pod.gpu)),
        )

    def _variables(self, node: Mapping[str, Any], outer: Mapping[str, str]) -> dict[str, str]:
        variables = dict(outer)
        for source in _tables(node.get("envFrom")):
            data = self._config_maps.get(str(_table(source, "configMapRef").get("name")), {})
            variables |= {
                f"{source.get('prefix') or ''}{name}": str(value or "") for name, value in data.items()
            }
        for item in (*_tables(node.get("envs")), *_tables(node.get("env"))):
            name, value, reference = str(item.get("name")), item.get("value"), _table(item, "valueFrom")
            if key := _table(reference, "configMapKeyRef"):
                value = self._config_maps.get(str(key.get("name")), {}).get(str(key.get("key")))
            if isinstance(value, str):
                variables[name] = self._substituted(value, variables)
            elif reference:  # so that whatever reads it is told that it is not known here
                variables[name] = f"${name}"
        return variables

    @staticmethod
    def _substituted(text: str, variables: Mapping[str, str]) -> str:
        """What is no variable may be a command for the container's shell."""
        parts = re.split(r"(?<!\$)\$\((\w+)\)", text)
        parts[1::2] = (
            variables.get(name, f"${name}" if name.isupper() else f"$({name})") for name in parts[1::2]
        )
        return _filled(parts)

    def _files(self, container: Mapping[str, Any], pod: _Pod) -> Files:
        files = Files(self._folder)
        volumes = {str(each.get("name")): _table(each, "configMap") for each in pod.volumes}
        for mount in _tables(container.get("volumeMounts")):
            volume, place = volumes.get(str(mount.get("name")), {}), str(mount.get("mountPath")).rstrip("/")
            paths = {str(item.get("key")): item.get("path") for item in _tables(volume.get("items"))}
            for key, text in self._config_maps.get(str(volume.get("name")), {}).items():
                if not mount.get("subPath"):
                    files.written[f"{place}/{paths.get(key, key)}"] = str(text)
                elif mount["subPath"] == paths.get(key, key):
                    files.written[place] = str(text)
        return files

    def _script(self, container: Mapping[str, Any], pod: _Pod) -> Script:
        command, arguments = (_words(container.get(key), key) for key in ("command", "args"))
        if pod.kind.startswith("Dynamo") and arguments and command[-1:] in ([], ["-c"]):
            # Its operator hands a worker's arguments to a shell, as one line.
            listed = as_list(container["args"])
            command, arguments = ["sh", "-c"], [" ".join(map(str, listed))]
        words = [self._substituted(word, pod.variables) for word in (*command, *arguments)]
        text = _text(container.get("image"), words, pod.variables)
        return Script(pod.name, text, self._files(container, pod), pod.replicas, pod.role, pod.gpu)
