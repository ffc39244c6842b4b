"""The model that `compare` downloads when it is given none, from a stand-in for the hub."""

import json
import os
import subprocess
import sys

import pytest

from ntbench.engine.models import open_model

ASK_FOR_DEFAULT = """
import json
from ntbench.bench.matrix.default_model import default_model
print(json.dumps(default_model(), default=str))
"""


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


@pytest.mark.slow
def test_without_the_hub_a_synthetic_model_stands_in_until_it_is_back(hub):
    hub.status = 503
    stand_in, note = ask_for_default(hub)
    assert stand_in.synthetic
    assert "Cannot fetch" in note
    assert "synthetic" in note
    hub.status = None
    assert not ask_for_default(hub)[0].synthetic
    stand_in.paths[0].unlink()
