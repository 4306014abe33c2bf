"""Traces as CSV, and folders that hold more than a trace."""

import gzip
import shutil
from pathlib import Path

import pytest

from kvsim import InputError, KvsimWarning, load_trace
from kvsim.trace.stats import trace_stats
from kvsim.util.files import write_atomically
from kvsim.util.outputs import claim_file, claim_folder

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-02-21 13:00:00.0000000,3000,20
2024-02-21 13:00:01.5000000,600,5
"""


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        gzip.compress(AZURE.encode(), mtime=0),
        AZURE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        ("Größe\n\n" + AZURE.replace("\n", "\r\r")).encode("cp1252"),
        AZURE.replace("2024-02-21 13", "2/21/2024 1").replace("0000,", " PM,").replace("3000", '"3,000"'),
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,x,3000,20,3020\n6.5,x,600,5,605",
        "arrived_at;num_prefill_tokens;num_decode_tokens\n0;3.000;20\n;;\n1,5;600;5\n",
        "timestamp,input_length,output_length\n0,3000,20\n1500,600,5\n",
        'Time (s),Prompt,Prompt tokens,Completion tokens\n0,"a\nb",3000,20\n1.5,c,600.0,5\n',
        "created_at,prompt_tokens,completion_tokens\n1780000000,3000,20\n1780000001.5,600,5\n",
    ],
)
def test_spellings_of_one_table(load, content):
    requests = load(content)._requests
    assert (requests.input_tokens.tolist(), requests.output_tokens.tolist()) == ([3000, 600], [20, 5])
    assert requests.start_s[1] - requests.start_s[0] == 1.5


def test_ids_and_sessions(examples, load):
    stats = trace_stats(load(examples / "requests.csv"))
    assert [stats[key] for key in ("format", "sessions", "listed_blocks", "distinct_blocks")] == [
        "csv",
        2,
        14,
        9,
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("time,prompt_tokens\n5,9\n", "line 2: .*timestamp_s or timestamp_ms"),
        ("Timestamps,prompt_tokens\n5,9\n", "line 2: .*timestamp_s or timestamp_ms"),
        ("sent_date,prompt_tokens\n5,9\n", 'line 1: if "sent_date" is the arrival'),
        ("Chat ID,prompt_tokens\n5,9\n", 'line 1: if "Chat ID" tells conversations apart'),
        ("prompt_tokens,input_tokens\n5,9\n", "line 1: .*Keep one"),
        (AZURE.replace("2024-02-21", "01/02/2024"), "line 2: .*day and month"),
        (AZURE.replace("600", "many"), 'line 3: "ContextTokens" is text: expected a number'),
        (AZURE.removesuffix("0,5\n"), "line 3: has 2 cells"),
        (AZURE.replace("3000", '"3000'), "line 2: .*quote"),
        ("a,b\n1,2\n", "no header"),
    ],
)
def test_what_is_unclear_is_refused(load, write, text, words):
    with pytest.raises(InputError, match=words):
        load(write(text, "t.csv"))


def test_skip_bad(load):
    trace = load(AZURE.replace("600", "secret"), skip_bad=True)
    assert (len(trace), trace._origin.skipped_records) == (1, 1)
    assert "line 3" in trace._origin.notes[0] and "secret" not in trace._origin.notes[0]


def test_a_folder_is_read_for_tables_only_if_it_has_no_json(examples, load, write):
    folder = write(AZURE, "all/a.csv").parent
    assert len(load(folder)) == 2
    assert len(load(Path(shutil.make_archive(folder, "gztar", folder)))) == 2
    shutil.copy(examples / "weka.jsonl", folder)
    assert load(folder).fingerprint == load(examples / "weka.jsonl").fingerprint


def test_results_in_a_folder_are_no_part_of_its_trace(examples, load, tmp_path):
    text = (examples / "weka.jsonl").read_text()
    write_atomically(claim_file(tmp_path / "weka.jsonl", "trace synth", 1), text)
    write_atomically(claim_file(tmp_path / "requests.jsonl", "run", 1), '{"ttft_s": 1}')
    write_atomically(claim_folder(tmp_path / "out", "sweep", 1) / "results.parquet", "PAR1")
    assert load(tmp_path).fingerprint == load(examples / "weka.jsonl").fingerprint


@pytest.mark.parametrize(
    ("last", "requests"),
    [("Total,5,300,20", 2), ("grand total:,5,300,20", 2), ("Total,9,50,5", 3), ("b,9,300,20", 3)],
)
def test_a_row_of_totals_is_no_request(tmp_path, last, requests):
    path = tmp_path / "a.csv"
    path.write_text(f"session_id,timestamp_s,input_tokens,output_tokens\na,0,100,10\na,5,200,10\n{last}\n")
    with pytest.warns(KvsimWarning, match="no hash ids"):
        assert len(load_trace(path)) == requests
