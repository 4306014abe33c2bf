"""The docs' links, paths, commands and generated tables agree with the code."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import kvsim
from docs import generate
from docs.tables import filled
from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Attention, Draft, Model, Precision, Recurrent
from kvsim.cli.app import app
from kvsim.util.fields import parsers

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
REFERENCE = ROOT / "docs" / "reference"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [
    README,
    ROOT / "CHANGELOG.md",
    *MANUAL,
    *sorted(page for folder in ("kvsim", "tests", "traces") for page in (ROOT / folder).rglob("*.md")),
]
SOURCE_FOLDERS = ("kvsim", "kernels", "tests", "experiments", "benchmarks", "docs")


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page).replace("\\\n", ""), flags=re.DOTALL)


def anchors(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path in re.findall(r"\]\((docs/[\w/-]+\.md)", prose(README))}
    assert listed == set(MANUAL)


def test_source_paths_in_the_manual_exist():
    """A path with NAME in it is one that a recipe tells the reader to create."""
    missing = []
    for page in (README, *MANUAL):
        paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*", read(page))
        missing += [
            (page.name, path)
            for path in paths
            if not (ROOT / re.sub(r"[^/]*NAME.*", "", path).rstrip(".")).exists()
        ]
        modules = [ROOT / name.replace(".", "/") for name in re.findall(r"python -m ([\w.]+)", read(page))]
        missing += [
            (page.name, each) for each in modules if not (each.is_dir() or each.with_suffix(".py").exists())
        ]
    assert missing == []


def test_pages_that_the_source_names_exist():
    missing = [
        (file.name, page)
        for folder in SOURCE_FOLDERS
        for file in (ROOT / folder).rglob("*.py")
        for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", read(file))
        if not (ROOT / page).exists()
    ]
    assert missing == []


def test_commands_and_their_options_exist():
    for page in PAGES:
        lines = re.findall(r"`kvsim ([a-z-][^`]*)`", prose(page))
        lines += re.findall(
            r"^(?:\$ |    )?kvsim ([a-z]+ [^`\n]*--.*)", read(page).replace("\\\n", ""), flags=re.MULTILINE
        )
        for line in lines:
            command, words = app, shlex.split(line, comments=True)
            while hasattr(command, "commands") and words and not words[0].startswith("-"):
                command = command.commands[words.pop(0)]
            known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
            assert {word for word in words if word.startswith("--")} <= known, (page.name, line)


def test_make_targets_exist():
    named = {
        target for page in PAGES for target in re.findall(r"(?:`|^)make (\w+)(?:`| +#)", read(page), re.M)
    }
    assert {"demo", "test"} <= named <= set(re.findall(r"^(\w+):", read(ROOT / "Makefile"), re.M))


@pytest.mark.parametrize("page", [README, ROOT / "docs" / "tutorial.md"], ids=lambda page: page.name)
def test_a_new_user_can_follow(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "traces", tmp_path / "traces")
    monkeypatch.chdir(tmp_path)
    demo = re.search(r"^demo:.*\n\t\S*/(kvsim .*)", read(ROOT / "Makefile"), re.M)[1]
    script = "".join(code_blocks(page, "sh")).replace("make demo", demo)
    commands = re.findall(r"^kvsim (.*)", script, re.M)
    assert len(commands) >= 3
    for command in commands:
        done = cli(*shlex.split(command, comments=True))
        assert done.code == 0, (command, done.err)
    for block in code_blocks(page, "python"):
        exec(block, {})
    assert [path for path in re.findall(r"\bout/[\w/]+\.\w+", read(page)) if not Path(path).exists()] == []


def test_generated_tables_are_current():
    stale = [page.name for page, sections in generate.pages().items() if filled(page, sections) != read(page)]
    assert stale == [], "run `make docs`"


def documented_keys(page, heading):
    """The names in the first column of the tables under a heading."""
    section = re.search(rf"^## {re.escape(heading)}$.*?(?=^## |\Z)", read(REFERENCE / page), re.M | re.S)
    cells = re.findall(r"^\| (`.*?) \|", section[0], re.M)
    return {key for cell in cells for key in re.findall(r"`(\w+)`", cell)}


def test_the_keys_of_models_and_gpus_are_documented():
    assert documented_keys("catalog.md", "Keys of a GPU") == set(parsers(Gpu))
    model_keys = {key for kind in (Model, Attention, Recurrent, Precision, Draft) for key in parsers(kind)}
    assert documented_keys("catalog.md", "Keys of a model") == model_keys


def test_every_column_of_a_result_is_documented():
    result = kvsim.run("minimax-m2.5-h100", concurrency=4, settings={"workload.duration": 60}, ensemble=0)
    text = read(REFERENCE / "metrics.md") + read(REFERENCE / "ranges.md")
    names = {*result.metrics, *result.all_requests.columns, *result.timeline.columns}
    assert [name for name in names if f"`{re.sub('_(std|low|high)$', '', name)}`" not in text] == []
