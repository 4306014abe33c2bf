import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.keys import known_parsers, plain_setting
from kvsim.scenario.resolve import concurrencies, resolve
from kvsim.scenario.sources import preset_names
from kvsim.util.limits import MAX_EXTENDS_DEPTH

SAMPLE = Path(__file__).parents[1] / "fixtures" / "formats" / "scenario-v1.toml"


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_later_sources_win(write):
    path = write(
        'extends = "kimi-k3-b300"\nserving.memory_fraction = 0.91\n'
        "[[points]]\nfrom_concurrency = 32\nserving.memory_fraction = 0.89\n"
        "[[points]]\nconcurrency = [40, 48]\nserving.memory_fraction = 0.88\n"
    )
    key = "serving.memory_fraction"

    def fraction(source, concurrency, **options):
        scenario = resolve(source, concurrency=concurrency, **options)
        return scenario.serving.memory_fraction, scenario.origins[key].label

    assert fraction("kimi-k3-b300", 55) == (0.92, "preset kimi-k3-b300")
    assert fraction("kimi-k3-b300", 56) == (0.90, "preset kimi-k3-b300, [[points]] 3")
    assert fraction(path, 31) == (0.91, str(path))
    assert fraction(path, 64) == (0.89, f"{path}, [[points]] 1")
    assert fraction(path, 48) == (0.88, f"{path}, [[points]] 2")
    assert fraction(path, 48, settings={key: "87%"}) == (0.87, "--set")
    assert fraction(path, 48, settings={key: 0.87}, varied={key: "0.86"}) == (0.86, "--vary")
    assert fraction({"extends": "kimi-k3-b300", key: 0.93}, 64)[0] == 0.93


def test_the_list_of_concurrencies():
    assert concurrencies(SAMPLE) == (16, 48, 64)
    assert concurrencies(SAMPLE, {"workload.concurrency": "8, 4, 8"}) == (8, 4)
    assert resolve(SAMPLE).concurrency == 16
    assert resolve(SAMPLE, concurrency=8, varied={"workload.concurrency": 60}).serving.memory_fraction == 0.9


def test_one_form_of_a_size_clears_the_others():
    host = resolve(SAMPLE, settings={"host.size_per_rank": "1GB", "host.ratio": 2}).host
    assert (host.size, host.size_per_rank, host.ratio) == (None, None, 2)
    assert resolve(SAMPLE, concurrency=64).serving.kv_pool is None
    assert resolve("kimi-k3-b300", settings={"serving.kv_pool": "40GiB"}).serving.memory_fraction is None


@pytest.mark.parametrize("settings", [{"host.size": 0}, {"host.ratio": "0"}, {"host.backend": "none"}])
def test_turning_the_tier_off(settings):
    deployed = deploy(resolve(SAMPLE, settings=settings))
    assert (deployed.deployment.serving.host, deployed.host_bytes, deployed.warnings) == (None, 0, ())


def test_another_engine_drops_the_version_and_two_roles_drop_serving():
    assert resolve(SAMPLE, settings={"engine": "SGLang"}).engine_version is None
    scenario = resolve(SAMPLE, settings={"prefill.tp": 8, "decode.dp": 16})
    assert (scenario.serving.dcp, scenario.decode.dp) == (1, 16)


def test_dotted_keys_amend_the_model_whatever_their_order():
    changes = {"model.drafts.mtp.layers": 2, "model": "DeepSeek-V4-Pro", "model.drafts.dspark.layers": 4}
    model = resolve(SAMPLE, settings=changes).model
    assert (model.name, [draft.layers for draft in model.drafts.values()]) == ("deepseek-v4-pro", [2, 4])


def test_paths_are_relative_to_the_file_that_names_them(write, tmp_path, monkeypatch):
    write('extends = "h100"\nmemory = "90GiB"', "base/card.toml")
    write(
        'extends = "minimax-m2.5-h100"\ngpu = "card.toml"\nworkload.trace = "t.jsonl"\ntiming.calibration = "c.toml"',
        "base/base.toml",
    )
    path = write('extends = "../base/base.toml"', "study/mine.toml")
    monkeypatch.chdir(tmp_path / "study")
    scenario = resolve(path.name)
    assert (scenario.name, scenario.gpu.memory) == ("mine", 90 * 2**30)
    assert scenario.workload.trace == str(tmp_path / "base" / "t.jsonl")
    assert scenario.timing.calibration == str(tmp_path / "base" / "c.toml")
    assert resolve(path, trace="t.jsonl").workload.trace == str(tmp_path / "study" / "t.jsonl")
    assert resolve(path, trace="agentx-256k").workload.trace == "agentx-256k"


@pytest.mark.parametrize("source", [*preset_names(), SAMPLE], ids=str)
def test_a_resolved_scenario_reads_back_whole(source, write):
    own = {"gpu.node_dram": "9TB", "model.context_tokens": 500_000, "workload.duration": "10min"}
    for concurrency in concurrencies(source):
        for settings in ({}, own):
            scenario = resolve(source, concurrency=concurrency, settings=settings)
            assert resolve(json.loads(json.dumps(scenario.to_data()))) == scenario
    assert resolve(write(scenario.to_toml())) == scenario
    assert "extends" not in tomllib.loads(scenario.to_toml())


def test_varied_values_have_one_form():
    values = {
        "host.size": ("1.5 TB", 15 * 10**11),
        "serving.kv_pool": ("40GiB", 40 * 2**30),
        "serving.max_running": ("2X", "2x"),
        "router.affinity": ("15min", 900),
        "gpu": ("B300", "b300"),
        "gpu.memory": ("1GB", 10**9),
    }
    assert all(plain_setting(key, written) == plain for key, (written, plain) in values.items())


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" = ", "\xa0=\t"),
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: ("# Größe\n" + text).encode("cp1252"),
        lambda text: text.replace("64]", "64.0]").replace("tp = 8", 'tp = "8"').replace("16384", "16384.0"),
        lambda text: text.replace("1.5TB", "1.5 TB").replace("0.90", '"90%"').replace("3600", '"1h"'),
        lambda text: text.replace("1.5TB", "1500gb").replace("simple-cpu", "Simple_CPU"),
        lambda text: text.replace("b300", "B300").replace("kimi-k3", "Kimi-K3").replace("vllm", "vLLM"),
        lambda text: text.replace('"0.27"', "0.27").replace('"fp8"', '"FP8_E4M3"'),
        lambda text: text.replace('"0.27"', '"v0.27.1"').replace("21564193", "21,564,193"),
        lambda text: json.dumps(tomllib.loads(text)),
    ],
)
def test_ordinary_variants_read_the_same(edit, write):
    path = write(edit(SAMPLE.read_text()), SAMPLE.name)
    assert [resolve(path, concurrency=n) for n in (16, 64)] == [
        resolve(SAMPLE, concurrency=n) for n in (16, 64)
    ]


BASE = 'extends = "kimi-k3-b300"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (BASE + "[host]\nsize = 1.5TB", 'line 3: .*write size = "1.5TB", in quotes'),
        (BASE + "[workload]\nconcurrency = [16,", "line 3: is not valid TOML"),
        (BASE + "host.size = 0\nhost.size = 0\n", "line 3: is not valid TOML"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested beyond the limit"),
        ("model" + ".a" * 1500 + " = 1", "nested beyond the limit"),
        (BASE + "format_version = 2\nnovelty = 1", "format 2.*upgrade kvsim"),
        (
            BASE + "[serving]\nmemory_fractoin = 0.9",
            "unknown key serving.memory_fractoin; .* serving.memory_fraction",
        ),
        (BASE + "[hots]\nsize = 0", "unknown key hots; did you mean host"),
        (BASE + "[serving]\nconcurrency = 4", "did you mean workload.concurrency"),
        (BASE + '[serving]\ngpu = "b200"', "above the first table"),
        (BASE + "serving = 8", "serving: expected a table"),
        (BASE + 'gpu = "b3000"', "gpu: .*did you mean b300"),
        (BASE + 'model = "gone.json"', "gone.json: cannot be read"),
        (BASE + "host.size = 1500", "host.size: expected a size with its unit"),
        (BASE + "host.size = 0\nhost.ratio = 2", "forms of one size"),
        (BASE + "serving.kv_pool = 2285", 'expected a pool such as .*"2285 blocks"'),
        (BASE + "model.experts = 1e9", "limits are 4,096 layers and 16,384 experts"),
        (BASE + "serving.tp = 2.5", "serving.tp: expected a whole number"),
        (BASE + "serving.memory_fraction = nan", "expected a fraction"),
        (BASE + "decode.tp = 8", r"has \[serving\]"),
        ('extends = "deepseek-v4-b200-pd"\nserving.tp = 8', "set prefill.tp or decode.tp"),
        ('model = "kimi-k3"\ngpu = "b300"\nprefill.tp = 8', r"both \[prefill\] and \[decode\]"),
        ('model = "kimi-k3"', "add gpu"),
        (BASE + "workload.concurrency = [8, 0]", "from 1 to 100,000"),
        (BASE + "workload.concurrency = 1000000", "from 1 to 100,000"),
        (BASE + 'workload.duration = "8d"', "limit of 7 days"),
        (BASE + "[[points]]\nserving.tp = 8", r"\[\[points\]\] 1: say where it applies"),
        (BASE + "[[points]]\nfrom_concurency = 9\nserving.tp = 8", "from_concurrency"),
        (BASE + "[[points]]\nfrom_concurrency = 900\nserving.tpp = 8", r"\[\[points\]\] 1: unknown key"),
        (BASE + "[[points]]\nfrom_concurrency = 9\nto_concurrency = 8", "never applies"),
        ('extends = "kimi-k3-b30"', "did you mean kimi-k3-b300"),
        ('extends = "mine.toml"', r"in a circle \(mine.toml -> mine.toml\)"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_broken_file_is_refused_with_its_name_and_the_cure(text, message, write):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        resolve(write(text))


def test_a_long_chain_of_extends_is_refused(write):
    paths = [write(f'extends = "{n + 1}.toml"', f"{n}.toml") for n in range(MAX_EXTENDS_DEPTH + 2)]
    with pytest.raises(InputError, match="limit of 32 files") as refusal:
        resolve(paths[0])
    assert len(str(refusal.value)) < 300


ODD_VALUES = [
    0,
    1,
    2,
    3,
    8,
    64,
    100,
    0.001,
    0.5,
    2**30,
    10**12,
    10**18,
    -1,
    True,
    "",
    "2x",
    "1MB",
    "9TB",
    [],
    {},
]
ODD_VALUES += [
    "5 blocks",
    "7 tokens",
    "9 logged tokens",
    "all",
    "fp4",
    "bf16",
    "sglang",
    "vllm",
    "mooncake",
    "gpu",
]
GPU_AND_MODEL_KEYS = [
    "gpu.memory",
    "gpu.bf16_tflops",
    "gpu.node_dram",
    "model.experts",
    "model.family",
    "model",
]


@given(preset=st.sampled_from(preset_names()), data=st.data())
def test_any_settings_deploy_or_give_a_clean_error(preset, data):
    keys = st.sampled_from([*known_parsers(), *GPU_AND_MODEL_KEYS])
    accepted = {}
    for key, value in data.draw(
        st.lists(st.tuples(keys, st.sampled_from(ODD_VALUES)), min_size=8, max_size=8)
    ):
        try:
            deployed = deploy(resolve(preset, settings=accepted | {key: value}))
        except InputError as error:
            assert len(str(error)) < 400
        else:
            assert all(role.gpu_tokens > 0 for role in deployed.roles)
            accepted[key] = value
