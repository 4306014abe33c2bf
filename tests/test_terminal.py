"""Control characters in users' text never reach the terminal."""

import io
import json
import pickle
import sys
import tomllib

import pytest

import kvsim
from kvsim.cli import main
from kvsim.report.text.console import as_text, table
from kvsim.report.text.progress import progress_bar
from kvsim.util.terminal import EscapingStream, escape_controls

NAME = "a\x1b]0;title\x07\x9b2J\r\u202eb"
SHOWN = r"a\u001b]0;title\u0007\u009b2J\u000d\u202eb"


def test_an_escaped_string_keeps_its_meaning():
    assert escape_controls(f"{NAME}\té 東京\n") == f"{SHOWN}\té 東京\n"
    assert json.loads(f'"{SHOWN}"') == tomllib.loads(f'name = "{SHOWN}"')["name"] == NAME


@pytest.mark.parametrize("kind", [kvsim.InputError, kvsim.KvsimWarning])
def test_errors_and_warnings(kind):
    assert str(pickle.loads(pickle.dumps(kind(NAME)))) == SHOWN


def test_tables_and_lines():
    made = table(NAME)
    made.add_row(NAME)
    assert as_text(lambda console, part: console.print(NAME, part), made).count(SHOWN) == 3


def test_what_a_command_prints_itself(tmp_path, capsys):
    (trace := tmp_path / "t.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 1}')
    with pytest.raises(SystemExit) as stop:
        main(["trace", "convert", str(trace), "--out", str(tmp_path / NAME)])
    assert (stop.value.code, SHOWN in capsys.readouterr().out) == (0, True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stand_in", [EscapingStream, lambda stream: stream], ids=["command", "script"])
def test_a_bar_keeps_its_own_controls_and_escapes_the_rest(monkeypatch, stand_in):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stand_in(terminal := Terminal()))
    with progress_bar(NAME, 2):
        print(f"warning: {NAME}", file=sys.stderr)
    shown = terminal.getvalue()
    assert f"\r\x1b[2Kwarning: {SHOWN}\n" in shown
    assert "\\u001b" not in shown.replace(SHOWN, "")


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_bar_shows_while_the_workload_is_prepared(monkeypatch, tmp_path, command):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with pytest.raises(SystemExit):
        main([command, "qwen3.5-b200", "--concurrency", "4", "--trace", str(tmp_path / "absent.jsonl")])
    assert "Preparing the workload" in terminal.getvalue()


def test_a_star_import_leaves_the_builtins():
    names = {}
    exec("from kvsim import *", names)
    assert "run" in names and "list" not in names
    assert "list" in dir(kvsim) and kvsim.list is not list
