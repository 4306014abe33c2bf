"""Ordinary variants of a recipe import alike, broken ones are refused by line, and limits hold."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsim
from kvsim.importers.yaml import read_yaml
from kvsim.util import limits
from tests.importing.helpers import FAMILY, MASTER, PD, VLLM, command, edited, import_all


def reversed_keys(value):
    return {key: reversed_keys(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


REWRITES = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("---\n" + text.replace("\n", "  \n\n") + "---\n").encode(),
    "key order": lambda text: yaml.dump(reversed_keys(yaml.safe_load(text)), sort_keys=False).encode(),
    "JSON": lambda text: json.dumps(yaml.safe_load(text), indent=2).encode(),
    "unknown fields": lambda text: f'{text}заметка: {{when: 2026-13-45}}\n"a\\nb = 1": [1]\n'.encode(),
    "spelling": lambda text: (
        text.replace("size: 4", "size: 4.0")
        .replace("max-num-", "max_num_")
        .replace(": b", ": B")
        .replace("0.85", "85%")
        .replace("true", "True")
        .encode()
    ),
}


@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("sample", [PD, FAMILY, MASTER], ids=lambda path: path.stem)
def test_ordinary_variants_import_alike(tmp_path, sample, rewrite):
    (path := tmp_path / sample.name).write_bytes(REWRITES[rewrite](sample.read_text()))
    (tmp_path / "runners.yaml").write_bytes(MASTER.with_name("runners.yaml").read_bytes())
    scenarios = import_all(path, recipes=PD.parents[1])
    assert [tomllib.loads(str(each)) for each in scenarios] == import_all(sample)


@pytest.mark.parametrize("rewrite", ["byte-order mark", "CRLF", "UTF-16"])
def test_ordinary_variants_of_a_command_file(tmp_path, rewrite):
    (path := tmp_path / "imported.txt").write_bytes(
        REWRITES[rewrite](VLLM.replace(" --", " \\\n  --") + "\n")
    )
    assert command(path) == command(VLLM)


def test_anchors_and_merge_keys(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: &a {x: 1, y: ~}\nb: {x: 2, <<: [*a, {y: 3, z: 'null'}]}\n")
    assert read_yaml(path)["b"] == {"x": "2", "y": None, "z": "null"}


def test_a_repeated_key_is_warned_of(tmp_path):
    path = edited(PD, tmp_path, "max-num-seqs: 64", "max-num-seqs: 64\n      max-num-seqs: 32")
    with pytest.warns(kvsim.KvsimWarning) as caught:
        assert kvsim.import_recipe(path)[0]["prefill"]["max_running"] == 32
    assert "line 32: max-num-seqs is given twice" in str(caught[0].message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        ("a: 1\nb: 'cut\n  short", "line 2: is not valid YAML"),
        ("a: 1\nb: [1, 2\nc: 3\n", "line 2: is not valid YAML"),
        ("a: [1, 2\nc: 3\n", "line 1: is not valid YAML (did not find expected ',' or ']')"),
        ("a:\n  b: 1\n c: 2\n", "line 3: is not valid YAML"),
        ("a:\n\tb: 1\n", "line 2: is not valid YAML (found character that cannot start any token); indent"),
        ("a: 1\nb: \x07\n", "line 2: is not valid YAML (it has a control character)"),
        ("a: 1\nb: *c\n", "line 2: an alias has no"),
        ("a: &a\n  b: *a\n", "line 2: an alias has no"),
        ("a: {{ b }}\n", "line 1: a key must be text"),
        ("a: 1\n---\nb: 2\n", "line 3: a second document"),
        ("- 1\n", "line 1: is neither a recipe"),
        ("a: 1\n", "has neither `backend`"),
    ],
)
def test_broken_files(cli, tmp_path, text, message):
    (path := tmp_path / "broken.yaml").write_text(text)
    result = cli("import", path)
    assert (result.code, result.out) == (2, "")
    assert f"{path}: {message}" in result.err


def places(value, above=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [each for key, item in items for each in ((*above, key), *places(item, (*above, key)))]


ODD_VALUES = [
    None,
    "",
    "x",
    "0",
    "-1",
    "1e400",
    "nan",
    "9" * 5000,
    "{",
    [],
    [None],
    [[]],
    {},
    {"a": []},
    True,
    10**9,
]


@settings(max_examples=120)
@given(st.sampled_from([PD, FAMILY, MASTER]), st.sampled_from(ODD_VALUES), st.data())
def test_any_odd_value_gives_a_scenario_or_a_clean_refusal(tmp_path, sample, odd, data):
    table = document = read_yaml(sample)
    *path, last = data.draw(st.sampled_from(places(document)))
    for key in path:
        table = table[key]
    table[last] = odd
    (file := tmp_path / "odd.json").write_text(json.dumps(document))
    try:
        scenarios = import_all(file, recipes=PD.parents[1])
    except kvsim.InputError as error:
        message = str(error)
    else:
        assert [tomllib.loads(str(each)) for each in scenarios] == scenarios
        return
    assert message.startswith(str(file))


CAPPED = """
import json, resource, sys, time
import kvsim
kvsim.import_recipe
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29, mapped + 2**29))
for path in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, resource.RLIM_INFINITY))
    try:
        kvsim.import_recipe(path)
    except kvsim.InputError as error:
        print(json.dumps([path, str(error)]), flush=True)
"""


def chain(link, length):
    return "k0: &k0 x\n" + "".join(
        f"k{n + 1}: &k{n + 1} {link.replace('@', f'*k{n}')}\n" for n in range(length)
    )


PAST_A_LIMIT = {
    "aliases.yaml": (f"a: &a 1\nb: [{'*a,' * (limits.MAX_YAML_ALIASES + 1)}]", "line 2: .* 1,000 aliases"),
    "laughs.yaml": (chain("[@, @, @, @, @, @, @, @, @]", 30), "line 8: .* 1,000,000 values"),
    "values.yaml": (f"a: [{'1,' * 3 * limits.MAX_YAML_NODES}]", "line 1: .* 1,000,000 values"),
    "brackets.yaml": ("a: " + "[" * 10**6, "line 1: .* 200 levels"),
    "indents.yaml": ("".join(f"{' ' * depth}a:\n" for depth in range(2000)), "line 201: .* 200 levels"),
    "deep-aliases.yaml": (chain("[@]", 500), "line 201: .* 200 levels"),
    "deep-json.yaml": (PD.read_text().replace("'{\"kv", "'" + "[" * 10**6), "expected a map"),
    "variants.yaml": (f"base: {{}}\nzip_override_a: {{b: [{'1,' * 10**5}]}}", "1,000 variants"),
    "large.yaml": ("#" * (limits.MAX_TEXT_BYTES + 1), "16 MiB"),
    "long.sh": (VLLM + " -x" * 10**6, "131,072 characters"),
    "doubling.sh": ("A=x\n" + "A=$A$A\n" * 100 + VLLM, "131,072 characters"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (text, _) in PAST_A_LIMIT.items():
        (folder / name).write_text(text)
    paths = [str(folder / name) for name in PAST_A_LIMIT]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return {path.rpartition("/")[2]: message for path, message in map(json.loads, done.stdout.splitlines())}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_limits_hold_under_caps_on_memory_and_time(refusals, name):
    assert re.search(f"{name}: .*{PAST_A_LIMIT[name][1]}", refusals[name])
