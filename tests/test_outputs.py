"""The rule of all writers: only one's own unedited output of the same question is replaced."""

import os
import shutil

import pytest

from kvsim import InputError
from kvsim.util.files import write_atomically
from kvsim.util.outputs import claim_file, claim_folder, is_output_folder, written_by


def write(path, text, question="a", command="run", **options):
    write_atomically(claim_file(path, command, question, **options), text)


def test_the_same_question_replaces_its_own_output(tmp_path):
    write(path := tmp_path / "out.csv", "one", {"seeds": 8, "set": {}})
    write(path, "two", {"set": {}, "seeds": "8"})
    assert path.read_text() == "two"
    assert written_by(path) == "run"


@pytest.mark.parametrize(
    ("edit", "again", "reason"),
    [
        (None, {"question": "b"}, "other inputs or options"),
        (None, {"inputs": ["agentx"]}, "other inputs or options"),
        (None, {"command": "check"}, "not known as the output"),
        ("mine", {}, "has been changed"),
    ],
)
def test_all_else_needs_overwrite(tmp_path, edit, again, reason):
    write(path := tmp_path / "out.csv", "one")
    if edit:
        path.write_text(edit)
    with pytest.raises(InputError, match=f"{reason}.*--overwrite"):
        claim_file(path, **{"command": "run", "question": "a", **again})
    write(path, "two", overwrite=True, **again)
    assert path.read_text() == "two"


def test_an_empty_or_equal_file_is_not_in_the_way(tmp_path):
    (empty := tmp_path / "empty").touch(0o600)
    write(empty, "new")
    assert (empty.read_text(), empty.stat().st_mode & 0o777) == ("new", 0o600)
    (equal := tmp_path / "equal").write_text("same")
    write(equal, "same", content="same")
    assert written_by(equal) == "run"


def test_a_file_that_appears_during_the_work_stays(tmp_path):
    file = claim_file(path := tmp_path / "out.csv", "run", "a")
    path.write_text("mine")
    with pytest.raises(InputError, match="exists"):
        write_atomically(file, "result")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["traces/a.jsonl", "link", "hard"])
def test_an_input_is_never_replaced(tmp_path, name):
    (tmp_path / "traces").mkdir()
    (trace := tmp_path / "traces/a.jsonl").write_text("rows")
    (tmp_path / "link").symlink_to(trace)
    os.link(trace, tmp_path / "hard")
    for given in (trace,) if name == "hard" else (trace, trace.parent):
        with pytest.raises(InputError, match="is an input"):
            claim_file(tmp_path / name, "run", "a", inputs=[given], overwrite=True)


def test_inputs_of_one_base_name_differ_and_may_move_with_the_output(tmp_path):
    for name in ("old/a", "old/b"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "trace.jsonl").write_text(name)
    write(tmp_path / "old/out.csv", "one", inputs=[tmp_path / "old/a/trace.jsonl"])
    new = shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(InputError, match="other inputs"):
        write(new / "out.csv", "two", inputs=[new / "b/trace.jsonl"])
    write(new / "out.csv", "two", inputs=[new / "a/trace.jsonl"])


def test_a_folder_follows_the_same_rule_and_keeps_added_files(tmp_path):
    out = tmp_path / "out"
    write_atomically(claim_folder(out, "compare", "a") / "figures/gain.svg", "one")
    assert is_output_folder(out) and not is_output_folder(tmp_path)
    (out / "notes.md").write_text("mine")
    write_atomically(claim_folder(out, "compare", "a") / "figures/gain.svg", "two")
    with pytest.raises(InputError, match="other inputs"):
        claim_folder(out, "compare", "b")
    with pytest.raises(InputError, match=r"notes\.md: exists"):
        claim_folder(out, "compare", "a", names=["notes.md"])
    (out / "figures/gain.svg").write_text("retouched")
    with pytest.raises(InputError, match=r"gain\.svg: has been changed"):
        claim_folder(out, "compare", "a")
    folder = claim_folder(out, "compare", "b", overwrite=True)
    (folder / "figures/gain.svg").remove()
    assert (out / "figures/gain.svg").read_text() == "retouched"
    with pytest.raises(InputError, match="holds other files"):
        claim_folder(tmp_path, "compare", "a", overwrite=True)
