"""A stand-in for the Hugging Face hub, on a local port. Every repository holds the files of one folder."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tests.engine.convert.checkpoints import write_checkpoint


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        path = server.folder / unquote(self.path).split("/", 5)[-1]  # /OWNER/REPO/resolve/REVISION/FILE
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if server.status or not path.is_file():
            return self.answer(server.status or 404, b"", {})
        content = path.read_bytes()
        headers = {"ETag": hashlib.sha256(content).hexdigest()}
        if server.knows_ranges and (
            wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            return self.answer(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self.answer(200, content, headers)

    def do_GET(self):
        server = self.server
        server.requests += 1
        if self.path.startswith("/api/models/"):
            self.wfile.write(self.answer(server.status or 200, self.listing(), {}))
            return
        content = self.do_HEAD()
        if self.path.endswith((".safetensors", ".gguf")):
            server.weight_downloads += 1
            if server.weight_downloads <= server.damaged_downloads:
                content = content[:-4] + b"oops"
            if server.breaks_after:
                content = content[: server.breaks_after.pop(0)]
            server.weight_bytes += len(content)
        self.wfile.write(content)

    def listing(self):
        files = []
        for path in filter(os.path.isfile, self.server.folder.rglob("*")):
            size = self.server.claimed_bytes or path.stat().st_size
            large = {"size": size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "pointerSize": 1}
            files.append({"rfilename": str(path.relative_to(self.server.folder)), "size": size, "lfs": large})
        return json.dumps({"id": "any/name", "sha": self.server.commit, "siblings": files}).encode()

    def answer(self, status, content, headers):
        self.send_response(status)
        usual = {"X-Repo-Commit": self.server.commit, "Content-Length": str(len(content))}
        for name, value in (usual | headers | self.server.headers).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_checkpoint(tmp_path / "served", shards=2)
        server.status, server.headers = None, {}
        server.weight_downloads = server.damaged_downloads = server.weight_bytes = server.requests = 0
        server.commit, server.token, server.claimed_bytes, server.knows_ranges = "c" * 40, None, None, True
        server.breaks_after = []  # the bytes that each of the next downloads gets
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
