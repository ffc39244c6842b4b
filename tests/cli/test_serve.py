import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ntbench.common.errors import InputError, UnavailableError
from tests.cli.invoking import invoke, launch


@pytest.mark.slow
def test_serve_takes_its_key_from_the_environment_and_ends_a_stream_at_ctrl_c(endless, monkeypatch):
    monkeypatch.setenv("NTBENCH_API_KEY", "secret")
    with launch("serve", endless, "--port", "0", "--context", "65536", "--temperature", "0") as process:
        try:
            port = re.search(rb"http://127\.0\.0\.1:(\d+)/v1", process.stderr.readline())[1]
            with closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)) as connection:
                connection.request("GET", "/v1/models")
                assert b"invalid_api_key" in connection.getresponse().read()
                request = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
                connection.request(
                    "POST", "/v1/chat/completions", request, {"Authorization": "Bearer secret"}
                )
                stream = connection.getresponse()
                assert stream.readline().startswith(b"data: ")
                process.send_signal(signal.SIGINT)
                assert b"The server is stopping" in stream.read()
            assert (process.wait(60), process.stderr.read().strip()) == (130, b"Interrupted.")
        finally:
            process.kill()


def test_a_port_that_is_taken_is_named(tiny):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UnavailableError, match="already in use"),
    ):
        invoke("serve", tiny, "--port", taken.getsockname()[1])


@pytest.mark.parametrize(("source", "cause"), [("{% if %}", "template failed"), ("", "is empty")])
def test_a_broken_template_is_refused_at_the_start(tiny, tmp_path, source, cause):
    (tmp_path / "chat.jinja").write_text(source)
    with pytest.raises(InputError, match=cause):
        invoke("serve", tiny, "--port", 0, "--chat-template", tmp_path / "chat.jinja")


def test_without_the_extra_it_says_how_to_install_it(tiny, monkeypatch):
    monkeypatch.delitem(sys.modules, "ntbench.server.running", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UnavailableError, match=r"\[server\]"):
        invoke("serve", tiny, "--port", 0)


@pytest.mark.parametrize(("command", "extras"), [("serve", " server"), ("run", "")])
def test_the_script_installs_the_extra_only_for_serve(tmp_path, command, extras):
    for program in (tmp_path / "scripts/install", tmp_path / ".venv/bin/ntbench"):
        program.parent.mkdir(parents=True)
        program.write_text(f'#!/bin/sh\necho {program.name} "$@"\n')
        program.chmod(0o755)
    script = shutil.copy(Path(__file__).parents[2] / "scripts/ntbench", tmp_path / "scripts")
    assert subprocess.check_output([script, command], text=True) == f"install{extras}\nntbench {command}\n"
