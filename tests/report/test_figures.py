import itertools
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import kvsim
from tests.report.subjects import ODD_NAMES

pytestmark = pytest.mark.filterwarnings("error", "ignore:Glyph", "ignore::kvsim.KvsimWarning")

SWEEP = ("gain", "token_sources", "load", "interactivity", "timeline")
NO_LOAD = ("gain", "token_sources", "interactivity", "timeline")
FIGURES = {
    "run": ("token_sources", "timeline"),
    "one_point": ("token_sources", "interactivity", "timeline"),
    "tiers": SWEEP,
    "fifty_loads": SWEEP,
    "fifty_sizes": NO_LOAD,
    "odd_names": SWEEP,
    "partly_broken": SWEEP,
    "none_valid": (),
    "open_loop": NO_LOAD,
    "one_token_replies": ("token_sources",),
    "plan": ("search", "cost"),
    "hopeless_plan": ("search",),
    "fleet": ("frontier", "cost"),
    "hopeless_fleet": ("frontier",),
    "comparison": ("accuracy",),
}


def drawn_texts(figure, monkeypatch):
    """Each text that a rendering draws, with its box."""
    found, draw = [], Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            found.append((text.get_text(), text.get_window_extent(renderer)))

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", record)
        FigureCanvasAgg(figure).draw()
    return found


def assert_legible(figure, monkeypatch):
    texts = drawn_texts(figure, monkeypatch)
    assert len(texts) > 5
    assert not [text for text, box in texts if not all(figure.bbox.contains(*p) for p in box.get_points())]
    pairs = itertools.combinations([(text, box.padded(-0.5)) for text, box in texts], 2)
    assert not [(one, other) for (one, box), (other, next_box) in pairs if box.overlaps(next_box)]


def line(axes, label):
    return next(each for each in axes.lines if each.get_label() == label)


def words(figure):
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize("name", FIGURES)
def test_the_figures_that_apply_have_no_text_cut_off_or_overlapping(subjects, name, monkeypatch):
    subject = subjects.get(name)
    assert subject.figures == FIGURES[name]
    for figure in subject.figures:
        assert_legible(subject.figure(figure), monkeypatch)


@pytest.mark.parametrize(
    ("name", "figure", "reason"),
    [
        ("one_point", "gain", "with and without a tier"),
        ("one_point", "load", "two or more concurrencies"),
        ("none_valid", "timeline", "a valid point"),
        ("hopeless_plan", "cost", "meet the targets"),
        ("run", "gain", "Its figures are token_sources, timeline"),
    ],
)
def test_a_figure_that_does_not_apply_is_refused(subjects, name, figure, reason):
    with pytest.raises(kvsim.InputError, match=reason):
        subjects.get(name).figure(figure)


def test_the_bars_are_the_hit_rates_and_add_up_to_all_tokens(subjects):
    study = subjects.get("tiers")
    rows = study.table.filter(host_bytes=study.table["host_bytes"].max())
    layers = {
        layer.get_label(): [path.get_extents().height for path in layer.get_paths()]
        for layer in study.figure("token_sources").axes[-1].collections
    }
    assert layers["GPU hit"] == pytest.approx(rows["gpu_hit"].to_list())
    assert layers["DRAM hit"] == pytest.approx(rows["host_hit"].to_list())
    assert np.sum(list(layers.values()), axis=0) == pytest.approx(1)


def test_the_lines_are_the_tables_figures(subjects):
    study = subjects.get("tiers")
    rows = study.table.filter(host_bytes=0)
    axes = [*study.figure("load").axes, *study.figure("interactivity").axes]
    columns = [
        ("concurrency", "tokens_per_s_per_gpu"),
        ("concurrency", "p90_ttft_s"),
        ("p90_interactivity", "tokens_per_s_per_gpu"),
    ]
    for each, names in zip(axes, columns, strict=True):
        assert line(each, "no DRAM tier").get_xydata() == pytest.approx(rows.select(names).to_numpy())


def test_each_gain_is_in_the_cell_of_its_load_and_size(subjects):
    study = subjects.get("tiers")
    (axes,) = study.figure("gain").axes
    loads, sizes = (
        [label.get_text() for label in axis.get_ticklabels()] for axis in (axes.xaxis, axes.yaxis)
    )
    cells = {(loads[t.xy[0]], sizes[t.xy[1]]): t.get_text() for t in axes.texts if t.get_text().endswith("x")}
    rows = study.table.select("concurrency", "host.size", "throughput_gain").rows()
    assert cells == {(str(load), f"{size / 1e9:g} GB"): f"{gain:.2f}x" for load, size, gain in rows if size}
    assert "within the noise" in words(axes.figure)


def test_traffic_over_time_adds_up_to_the_bytes_moved(subjects):
    result = subjects.get("run")
    minutes, rates = line(result.figure("timeline").axes[-1], "from DRAM").get_data()
    moved_bytes = np.trapezoid(rates, minutes) * 60e9
    assert moved_bytes == pytest.approx(result.timeline["host_read_bytes"][-1])


def test_measurements_go_across_and_predictions_up(subjects):
    comparison = subjects.get("comparison")
    axes = comparison.figure("accuracy").axes[-1]
    marks = sorted(
        tuple(xy) for each in axes.lines if each.get_linestyle() == "None" for xy in each.get_xydata()
    )
    assert marks == comparison.table.select("total_tokens_per_s", "predicted_total_tokens_per_s").rows()


def test_a_plan_rings_its_answer(subjects):
    plan = subjects.get("plan")
    assert plan.figure("search").axes[0].lines[-1].get_xdata() == [plan.table["concurrency"][0]]


def test_a_fleets_frontier_rings_its_answer(subjects):
    plan = subjects.get("fleet")
    ringed = plan.figure("frontier").axes[0].lines[-1].get_xydata()[0]
    assert tuple(ringed) == pytest.approx(
        plan.table.select("dollars_per_hour", "p90_ttft_s").row(0), rel=0.05
    )


def test_lines_that_coincide_are_wider_the_lower_they_lie(subjects):
    lines = [
        each for each in subjects.get("tiers").figure("load").axes[0].lines if "DRAM" in each.get_label()
    ]
    assert len({each.get_ydata()[0] for each in lines}) == 1
    assert lines[0].get_linewidth() > lines[1].get_linewidth() > lines[2].get_linewidth()


def test_broken_points_are_named_and_not_drawn(subjects):
    study = subjects.get("partly_broken")
    assert {"failed", "not valid"} <= set(words(study.figure("token_sources")))
    figure = study.figure("interactivity")
    marks = sum(len(each.get_xdata()) for each in figure.axes[0].lines if each.get_linestyle() != "None")
    assert marks == study.table["valid"].sum()
    assert f"not valid: {len(study.table) - marks}." in " ".join(words(figure))


def test_names_stay_text_in_svg(subjects, tmp_path):
    subjects.get("odd_names").figure("load", tmp_path / "load.svg")
    root = ElementTree.parse(tmp_path / "load.svg").getroot()
    assert not [node for node in root.iter() if node.tag.endswith(("script", "img"))]
    text = " ".join(node.text for node in root.iter("{http://www.w3.org/2000/svg}text"))
    for part in (ODD_NAMES[0], "_hidden 中文", "long-A, no", "long-B, no"):
        assert part.replace(" ", "") in text.replace(" ", "")


@pytest.mark.parametrize(("suffix", "start"), [("PNG", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_files_do_not_depend_on_the_callers_settings_nor_change_them(subjects, tmp_path, suffix, start):
    result, paths = subjects.get("run"), [tmp_path / "new" / f"{name}.{suffix}" for name in "ab"]
    result.figure("token_sources", paths[0])
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        result.figure("token_sources", paths[1])
        assert dict.__eq__(matplotlib.rcParams, before)
    assert paths[0].read_bytes().startswith(start)
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize(
    ("name", "reason"), [("a.gif", r"\.png, \.svg"), ("file/a.png", "cannot be written")]
)
def test_a_bad_path_leaves_nothing(subjects, tmp_path, name, reason):
    (tmp_path / "file").touch()
    with pytest.raises(kvsim.InputError, match=reason):
        subjects.get("run").figure("token_sources", tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("options", "column"),
    [
        ({"optimal": True}, "capacity_blocks"),
        ({"capacity_blocks": [0, 700]}, "capacity_blocks"),
        ({"bytes_per_token": 126_976}, "capacity_bytes"),
    ],
)
def test_the_curve(subjects, monkeypatch, options, column):
    table = kvsim.curve(subjects.trace, order="start", **options)
    figure = kvsim.curve_figure(table)
    drawn = table.filter(table[column] > 0).select(column, "hit_rate")
    assert line(figure.axes[0], "LRU").get_xydata() == pytest.approx(drawn.to_numpy())
    assert_legible(figure, monkeypatch)


def test_what_is_no_curve_is_refused(subjects):
    with pytest.raises(kvsim.InputError, match="the table that"):
        kvsim.curve_figure(subjects.get("run").table)
    with pytest.raises(kvsim.InputError, match="a capacity above 0"):
        kvsim.curve_figure(kvsim.curve(subjects.trace, capacity_blocks=0))
