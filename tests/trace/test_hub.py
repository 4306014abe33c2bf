import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvsim import InputError
from kvsim.trace.io.hub import download

REQUEST = {"t": 0, "type": "n", "model": "m", "in": 128, "out": 1, "hash_ids": [0, 1]}
CORPUS = json.dumps({"id": "a", "block_size": 64, "requests": [REQUEST, REQUEST]}).encode()
ERRORS = {
    "absent": "RepoNotFound",
    "gated": "GatedRepo",
    "v9": "RevisionNotFound",
    "no.jsonl": "EntryNotFound",
}

# huggingface_hub reads its address on import, so each use runs in a process of its own.
LOAD = """
import sys, kvsim
for url in sys.argv[1:]:
    try:
        trace = kvsim.load_trace(url)
        print(len(trace), "requests, stand-in:", trace.stand_in)
    except kvsim.InputError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        error = next((ERRORS[part] for part in self.path.split("/") if part in ERRORS), None)
        self.send_response(404 if error or "/resolve/" not in self.path else 200)
        self.send_header(*(("X-Error-Code", error) if error else ("X-Repo-Commit", "a" * 40)))
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(CORPUS)))
        self.end_headers()

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.do_HEAD()
        self.wfile.write(CORPUS)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGING")) and not name.upper().endswith("_PROXY")
        }
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

        def load(*urls, **settings):
            command = [sys.executable, "-c", LOAD, *urls]
            done = subprocess.run(
                command, env=environment | settings, capture_output=True, text=True, check=True
            )
            return done.stdout.splitlines()

        server.fetched, server.load = [], load
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_downloads_once_and_then_works_offline(hub):
    url, loaded = "hf://semianalysisai/cc-traces-weka-062126", "2 requests, stand-in: False"
    assert hub.load(url, url) == [loaded, loaded]
    (fetched,) = [path for path in hub.fetched if "/resolve/" in path]
    assert fetched.startswith("/datasets/semianalysisai/cc-traces-weka-062126/resolve/")
    assert fetched.endswith("/traces.jsonl")

    cached, uncached = hub.load(url, "hf://owner/other", HF_HUB_OFFLINE="1")
    assert cached == loaded
    assert "cannot be reached" in uncached


def test_says_what_the_hub_lacks(hub):
    answers = {
        "hf://datasets/owner/set@v1/folder/part.jsonl": "2 requests",
        "hf://owner/absent": "no such data set",
        "hf://owner/gated": "is gated",
        "hf://owner/set@v9": "no such revision",
        "hf://owner/set/no.jsonl": "has no file no.jsonl",
    }
    for line, answer in zip(hub.load(*answers), answers.values(), strict=True):
        assert answer in line


@pytest.mark.parametrize("url", ["hf://", "hf://owner", "hf://own er/set", "hf://owner/set/../../file"])
def test_malformed_address(url):
    with pytest.raises(InputError, match="expected hf://OWNER/DATASET"):
        download(url)
