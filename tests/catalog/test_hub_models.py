"""Models by their Hugging Face id, from a server that the test starts."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.catalog.test_catalog import LLAMA

COMMIT = "a" * 40
FILES = {
    "acme/plain": {"config.json": LLAMA},
    "acme/small-fp8": {"config.json": LLAMA, "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}},
    "acme/mamba": {"config.json": LLAMA | {"mamba_d_state": 16}},
    "acme/gguf": {},
}
# huggingface_hub reads its address on import, so each use runs in a process of its own.
FIND = """
import sys, kvsim
for name in sys.argv[1:]:
    try:
        if name.startswith("vllm"):
            print(kvsim.import_recipe(name, gpu="h100", concurrency=1)[0]["model"]["name"])
        else:
            settings = kvsim.show({"model": name, "gpu": "h100"})["settings"]
            print(settings["precision"]["value"])
    except kvsim.InputError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        error = None
        if repository not in FILES:
            error = "GatedRepo" if "gated" in repository else "RepoNotFound"
        elif revision not in ("main", "v2", COMMIT):
            error = "RevisionNotFound"
        elif file not in FILES[repository]:
            error = "EntryNotFound"
        body = b"" if error else json.dumps(FILES[repository][file]).encode()
        self.send_response(404 if error else 200)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{len(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        kept = (name for name in os.environ if not name.upper().startswith(("HF_", "HUGGING")))
        environment = {name: os.environ[name] for name in kept if not name.upper().endswith("_PROXY")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

        def find(*names, **settings):
            command = [sys.executable, "-c", FIND, *names]
            done = subprocess.run(
                command, env=environment | settings, cwd=tmp_path, capture_output=True, text=True, check=True
            )
            assert not done.stderr
            return done.stdout.splitlines()

        server.asked, server.find = [], find
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_model_is_fetched_with_its_format_and_then_works_offline(hub, tmp_path):
    names = "acme/plain", "acme/small-fp8", "acme/plain@v2", "vllm serve acme/plain"
    assert hub.find(*names) == ["bf16", "fp8", "bf16", "plain"]
    hub.asked.clear()
    *known, unknown = hub.find(*names, "acme/other", HF_HUB_OFFLINE="1")
    assert known == ["bf16", "fp8", "bf16", "plain"]
    assert "its config is not cached" in unknown
    assert not hub.asked
    # Without the quantiser's file, the same config would pass for BF16.
    next(tmp_path.rglob("snapshots/*/hf_quant_config.json")).unlink()
    assert "its config is not cached" in hub.find("acme/small-fp8", HF_HUB_OFFLINE="1")[0]


def test_the_cache_serves_when_the_hub_is_down(hub):
    assert hub.find("acme/plain", "acme/small-fp8") == ["bf16", "fp8"]
    hub.shutdown()
    hub.server_close()
    *known, unknown = hub.find("acme/plain", "acme/small-fp8", "acme/other")
    assert known == ["bf16", "fp8"]
    assert "cannot be reached" in unknown


def test_each_failure_names_its_cure_and_known_names_stay_local(hub, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    answers = {
        "acme/gated": "set HF_TOKEN",
        "acme/absent": "no such model",
        "acme/plain@v9": "no revision v9",
        "acme/gguf": "has no config.json",
        "acme/mamba": "acme/mamba: mamba_d_state",
        "checkpoints/secret": "neither in the catalog nor a file",
        "Qwen/Qwen3-32B": "bf16",
    }
    for line, answer in zip(hub.find(*answers), answers.values(), strict=True):
        assert answer in line
    assert not [path for path in hub.asked if "secret" in path or "Qwen" in path]
