"""No code compares the name of an engine or a back end, except in the packages that define or import them."""

import ast
from pathlib import Path

import pytest

from kvsim.engines import ENGINES
from kvsim.tiers import BACKENDS

ROOT = Path(__file__).parents[1]
NAMES = {*ENGINES, *BACKENDS}
OWNERS = [ROOT / "kvsim" / name for name in ("engines", "tiers", "importers")]


def comparisons(source):
    """The lines that test a value against a name, written there or in a constant of the module."""
    tree = ast.parse(source)
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign)
        for target in getattr(node, "targets", None) or [node.target]
        if isinstance(target, ast.Name)
    }

    def has_name(node):
        node = constants.get(node.id) if isinstance(node, ast.Name) else node
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(has_name, node.elts))
        return isinstance(node, ast.Constant) and node.value in NAMES

    def operands(node):
        match node:
            case ast.Compare():
                return [node.left, *node.comparators]
            case ast.MatchValue():
                return [node.value]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                return node.args
        return []

    return [node.lineno for node in ast.walk(tree) if any(map(has_name, operands(node)))]


def test_no_name_is_compared_outside_its_packages():
    paths = [*(ROOT / "kvsim").rglob("*.py"), *(ROOT / "kernels" / "kvsim_kernels").rglob("*.py")]
    found = {path: lines for path in paths if (lines := comparisons(path.read_text("utf-8")))}
    outside = {path: lines for path, lines in found.items() if not any(map(path.is_relative_to, OWNERS))}
    assert not outside
    assert found, "the engines' own flags compare names, so the search has missed them"


@pytest.mark.parametrize(
    "source",
    [
        'a = 1 if scenario.engine == "vllm" else 2',
        'a = "sglang" != engine',
        'a = backend not in ("none", "hicache")',
        'STORES = {"mooncake", "lmcache"}\na = backend in STORES',
        'match backend:\n    case "offloading" | "none": pass',
        'a = backend.startswith("simple-cpu")',
    ],
)
def test_each_way_of_comparing_is_found(source):
    assert comparisons(source) == [source.count("\n") + 1]


def test_a_name_that_is_only_a_value_is_no_comparison():
    assert not comparisons('engine = "vllm"\na = row.get("engine", "sglang") == other')
