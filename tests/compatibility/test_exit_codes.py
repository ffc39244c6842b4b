"""Each exit code of 27df052, from a real invocation. Scripts depend on these numbers."""

import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.compatibility.surface import fields_of
from tests.compatibility.test_surface import FROZEN
from tests.models import tiny_model

CPU = ("--backend", "cpu", "--threads", "1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("exit-codes") / "tiny.gguf", context=65536)


def test_0_when_done(ntbench):
    assert ntbench("--version").returncode == 0


def test_1_when_the_work_fails(ntbench, tmp_path):
    damaged = tiny_model(tmp_path / "nan.gguf", "f32")
    content = damaged.read_bytes()
    half = len(content) // 2
    damaged.write_bytes(content[:half].ljust(len(content), b"\xff"))
    finished = ntbench("run", damaged, *CPU, "-p", "a")
    assert finished.returncode == 1 and "not numbers" in finished.stderr


@pytest.mark.parametrize("argument", ["missing.gguf", "--no-such-option"])
def test_2_when_a_file_or_an_option_cannot_be_used(ntbench, tmp_path, argument):
    finished = ntbench("plan", argument, cwd=tmp_path)
    assert finished.returncode == 2 and argument in finished.stderr


def test_3_when_a_safety_check_refuses(ntbench, model, tmp_path):
    other_run = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(other_run, fcntl.LOCK_EX)
    finished = ntbench("compare", model, *CPU, "-o", tmp_path)
    os.close(other_run)
    assert finished.returncode == 3 and "is writing to" in finished.stderr


@pytest.mark.slow
def test_0_with_every_field_written_and_4_once_the_cells_tokens_differ(ntbench, model, tmp_path):
    profile, saved = tmp_path / "two.yaml", tmp_path / "out" / "result.json"
    profile.write_text("repeats: 1\ntokens: 4\nplacement: resident\ncells: [{name: a}, {name: b}]")
    command = ("compare", model, *CPU, "--profile", profile, "-o", saved.parent)
    assert ntbench(*command).returncode == 0

    result = json.loads(saved.read_text())
    written = set(fields_of(result, "result.json: "))
    keys = [fact for fact in FROZEN["result_fields"] if fact.startswith("result.json: .")]
    keys = [key for key in keys if key.count(" ") == 1 and not key.endswith("[]")]
    assert [
        key for key in keys if f"{key.rpartition('.')[0]} is object" in written and key not in written
    ] == []

    result["cells"][1]["token_ids"][0] ^= 1
    saved.write_text(json.dumps(result))
    finished = ntbench(*command, "--resume")
    assert finished.returncode == 4 and "TOKENS DIFFER" in finished.stderr


def test_5_when_the_machine_lacks_what_was_asked_for(ntbench, model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finished = ntbench("run", model, "--backend", "cuda", "-p", "a")
    assert finished.returncode == 5 and "GPU" in finished.stderr


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_130_and_143_when_interrupted(model, number, code):
    command = [sys.executable, "-m", "ntbench", "run", model, *CPU, "-p", "a", "-n", "60000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1)
        process.send_signal(number)
        process.communicate(timeout=30)
    assert process.returncode == code
