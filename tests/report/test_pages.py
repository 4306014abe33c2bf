import base64
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import kvsim
from tests.report.subjects import ODD_NAMES
from tests.studies import toys

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.rows, self._parts = [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self._parts.append(data)
        if self.lasttag in ("td", "th") and data.strip():
            self.rows[-1].append(data)

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.elements if attribute in attrs]


def read(path):
    return Document(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(("method", "names"), [("report", []), ("figure", ["token_sources"])])
def test_a_file_is_replaced_only_by_the_same_question(subjects, tmp_path, method, names):
    def write(made, path, **more):
        getattr(made, method)(*names, path, **more)

    path = tmp_path / "mine.svg"
    path.write_text("mine")
    with pytest.raises(kvsim.InputError, match="overwrite=True"):
        write(subjects.get("run"), path)
    assert path.read_text() == "mine"
    write(subjects.get("run"), path, overwrite=True)
    write(subjects.get("run"), path)
    with pytest.raises(kvsim.InputError, match="other inputs or options"):
        write(subjects.get("open_loop"), path)


def test_a_sweep_writes_one_page_that_needs_nothing_else(subjects, tmp_path):
    study = kvsim.sweep(subjects.scenario(), vary=toys.SIZES, out=tmp_path)
    page = read(tmp_path / "report.html")
    assert page.values("id") == list(study.figures)
    assert not page.values("href")
    images = [base64.b64decode(src.removeprefix("data:image/svg+xml;base64,")) for src in page.values("src")]
    assert images == [(tmp_path / "figures" / f"{name}.svg").read_bytes() for name in study.figures]
    assert {page.text.count(paragraph) for paragraph in study.verdict.splitlines()} == {1}
    for part in (
        "real workload",
        f"{study.table['timing'][0]} timing",
        "evicted from every tier",
        "host.size,",
    ):
        assert part in page.text
    header, *rows = page.rows[:5]
    assert [row[header.index("GPU hit")] for row in rows] == [f"{hit:.1%}" for hit in study.table["gpu_hit"]]

    kvsim.sweep(subjects.scenario(), concurrency=16, out=tmp_path, overwrite=True)
    left = {path.name for path in (tmp_path / "figures").iterdir()}
    names = ("token_sources", "interactivity", "timeline")
    assert left == {f"{name}.{suffix}" for name in names for suffix in ("png", "svg")}


@pytest.mark.parametrize("verb", [["sweep"], ["plan"], ["plan", "--set", "serving.workers=auto"]])
def test_a_page_says_what_ran_at_what_price_and_its_command_makes_it_again(subjects, cli, tmp_path, verb):
    scenario = subjects.folder / "my toy's.toml"
    scenario.write_text(toys.SCENARIO)
    args = [
        *verb,
        scenario,
        "--concurrency",
        16,
        "--vary",
        "host.size=0,160GiB",
        "--gpu-price",
        3,
        "--ensemble",
        0,
    ]
    assert cli(*args, "--out", tmp_path / "one").code == 0
    text = read(tmp_path / "one" / "report.html").text
    for part in (
        "minimax-m2.5",
        "8 h100 GPUs",
        "vLLM 0.",
        "1 x TP8",
        "sessions.jsonl",
        "160 GiB",
        "$3.00",
        "$24.05",
    ):
        assert part in text
    command = re.search(r"again: kvsim (.*? --ensemble 0)", text)[1]
    assert cli(*shlex.split(command), "--json").out == cli(*args, "--json").out


def test_total_dram_is_told_from_the_setting(subjects):
    scenario = subjects.scenario(engine="sglang", host={"backend": "mooncake"}, serving={"kv_pool": "20GB"})
    study = kvsim.sweep(scenario, concurrency=2, vary={"host.size": ["0.5TB", "1TB"]}, ensemble=0)
    header, row = Document(study._repr_html_()).rows[:2]
    assert row[header.index("host.size")] == "0.5 TB"
    assert row[header.index("DRAM, in all")] == f"{study.table['host_bytes'][0] / 1e12:.4g} TB" != "0.5 TB"


def test_compare_writes_its_page(subjects, tmp_path):
    scores = subjects.get("comparison").scores.filter(group="all", metric="total_tokens_per_s")
    kvsim.compare(subjects.folder / "points.csv", scenario=subjects.scenario(), out=tmp_path)
    page = read(tmp_path / "report.html")
    assert page.values("id") == ["accuracy"]
    assert ["Throughput", "2", f"{scores['error'][0]:.1%}", f"{scores['bias'][0]:+.1%}"] in page.rows


def test_a_page_with_no_valid_point_has_warnings_and_no_figure(subjects, tmp_path):
    subjects.get("none_valid").report(tmp_path / "page.html")
    page = read(tmp_path / "page.html")
    assert not page.values("src")
    assert "2 not valid" in page.text
    assert "pass the context limit of 21,000" in page.text


def test_a_page_has_every_warning_that_the_sweep_gave(subjects):
    with pytest.warns(kvsim.KvsimWarning) as given:
        study = subjects.partly_broken()
    text = Document(study._repr_html_()).text
    assert len(given) > 1
    assert not [warning.message for warning in given if str(warning.message) not in text]


@pytest.mark.parametrize("name", ["odd_names", "plan", "fleet", "comparison"])
def test_names_stay_text(subjects, tmp_path, name):
    subject = subjects.get(name)
    subject.report(tmp_path / "page.html")
    for page in (read(tmp_path / "page.html"), Document(subject._repr_html_())):
        assert ODD_NAMES[0] in page.text
        assert "script" not in dict(page.elements)
        assert not page.values("onerror")
        assert not {"\x07", "\u202e"} & set(page.text)


def test_a_stand_in_is_labelled_on_the_page_and_in_the_figure():
    result = kvsim.run("minimax-m2.5-h100", concurrency=4, settings={"workload.duration": "300s"})
    assert "stand-in workload" in Document(result._repr_html_()).text
    assert any("stand-in workload" in text.get_text() for text in result.figure("timeline").texts)


def test_notebooks_show_a_description_and_a_check(subjects, tmp_path):
    shown = Document(kvsim.show(subjects.scenario(ODD_NAMES[0]))._repr_html_())
    assert ODD_NAMES[0] in shown.text
    assert ["host.size", "200 GB"] in [row[:2] for row in shown.rows]
    kvsim.sweep(subjects.scenario(), concurrency=2, out=tmp_path)
    assert "Passed: 1 of 1 points" in Document(kvsim.check(tmp_path)._repr_html_()).text


def test_matplotlib_loads_only_for_a_figure_and_pyplot_never(subjects):
    script = f"""
import sys, kvsim
study = kvsim.sweep({subjects.scenario()!r}, concurrency=2)
str(study), study.figures, study._repr_html_()
print("matplotlib" in sys.modules)
study.figure("timeline")._repr_png_()
print("matplotlib" in sys.modules, "matplotlib.pyplot" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["False", "True", "False"], done.stderr
