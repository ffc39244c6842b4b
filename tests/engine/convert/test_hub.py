"""Downloads and the default model, against a stand-in for the hub on a local port."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ntbench.engine.models import open_model
from tests.engine.convert.checkpoints import CONFIG, write_checkpoint

ASK_FOR_DEFAULT = """
import json
from ntbench.bench.matrix.default_model import default_model
print(json.dumps(default_model(), default=str))
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.folder / self.path.rpartition("/")[2]
        found = path.is_file() and not self.server.status
        content = path.read_bytes() if found else b""
        self.send_response(self.server.status or (200 if found else 404))
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if self.path.endswith(".safetensors"):
            self.server.weight_downloads += 1
            if self.server.weight_downloads <= self.server.damaged_downloads:
                content = content[:-4] + b"oops"
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_checkpoint(tmp_path / "served", shards=2)
        server.status, server.headers = None, {}
        server.weight_downloads = server.damaged_downloads = 0
        server.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        } | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask_for_default(hub, runs=1):
    command = [sys.executable, "-c", ASK_FOR_DEFAULT]
    processes = [subprocess.Popen(command, env=hub.environment, stdout=subprocess.PIPE) for _ in range(runs)]
    (answer,) = {process.communicate(timeout=120)[0] for process in processes}
    path, note = json.loads(answer)
    return open_model(path), note


def test_runs_at_once_share_one_download_and_a_damaged_import_is_made_again(hub):
    model, note = ask_for_default(hub, runs=2)
    assert (model.synthetic, note, hub.weight_downloads) == (False, None, 2)
    os.truncate(model.paths[0], 10_000)
    hub.status = 503
    assert ask_for_default(hub)[0].fingerprint == model.fingerprint


def test_without_the_hub_a_synthetic_model_stands_in_until_it_is_back(hub):
    hub.status = 503
    stand_in, note = ask_for_default(hub)
    assert stand_in.synthetic
    assert "Cannot fetch" in note
    assert "synthetic" in note
    hub.status = None
    assert not ask_for_default(hub)[0].synthetic
    stand_in.paths[0].unlink()


def test_a_damaged_download_is_never_imported_and_does_not_stick(ntbench, hub, tmp_path):
    hub.damaged_downloads = 2
    command = ("import", "owner/model", "-o", tmp_path / "model.gguf")
    finished = ntbench(*command, env=hub.environment)
    assert finished.returncode == 5
    assert "SHA-256" in finished.stderr
    assert not (tmp_path / "model.gguf").exists()
    assert ntbench(*command, env=hub.environment).returncode == 0


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(404, "RepoNotFound", "neither a folder nor"), (403, "GatedRepo", "gated model")],
)
def test_says_why_the_hub_will_not_give_a_model(ntbench, hub, tmp_path, status, code, words):
    hub.status, hub.headers = status, {"X-Error-Code": code}
    finished = ntbench("import", "owner/model", "-o", tmp_path / "model.gguf", env=hub.environment)
    assert finished.returncode == 2
    assert words in finished.stderr


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(ntbench, hub, tmp_path):
    (hub.folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": "gemma3"}))
    finished = ntbench("import", "owner/model", "-o", tmp_path / "model.gguf", env=hub.environment)
    assert "'gemma3'" in finished.stderr
    assert hub.weight_downloads == 0
