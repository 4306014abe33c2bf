import warnings
from pathlib import Path

import kvsim
from kvsim.scenario.resolve import resolve

SAMPLES = Path(__file__).parents[1] / "fixtures" / "recipes"
PD, FAMILY = SAMPLES / "recipes" / "pd.yaml", SAMPLES / "recipes" / "family.yaml"
MASTER = SAMPLES / "configs" / "master.yaml"
VLLM = "vllm serve MiniMaxAI/MiniMax-M2.5 --tensor-parallel-size 4"
SGLANG = "python3 -m sglang.launch_server --model-path MiniMaxAI/MiniMax-M2.5 --tp 4"


def import_all(source, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kvsim.KvsimWarning)
        return kvsim.import_recipe(source, **options)


def imported(source, **options):
    (scenario,) = import_all(source, **options)
    return scenario


def command(text, **options):
    return imported(text, **{"gpu": "b200", "concurrency": 8} | options)


def settings_at(scenario, concurrency=None):
    return resolve(scenario, concurrency=concurrency).plain_settings()


def edited(sample, folder, old, new):
    text = sample.read_text()
    assert old in text
    path = folder / sample.name
    path.write_text(text.replace(old, new))
    return path


def is_warned(scenario, text):
    return any(text in warning for warning in scenario.warnings)
