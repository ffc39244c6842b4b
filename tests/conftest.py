import inspect
import os
import signal
import subprocess
import sys

import huggingface_hub.constants  # noqa: F401 - it must read HF_HUB_OFFLINE before a test sets that
import pytest
from hypothesis import settings

from ntbench.engine.models import open_model
from ntbench.engine.planning import machine
from tests import needs
from tests.engine.convert.fake_hub import hub  # noqa: F401 - a fixture
from tests.models import smollm2, tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the commands that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


SLOW_FOLDERS = {"benchmarks", "guest"}
SMOLLM2_FIXTURES = {"real", "real_f16", "smollm2"}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        calls_smollm2 = "smollm2" in inspect.unwrap(item.function).__code__.co_names
        if calls_smollm2 or SMOLLM2_FIXTURES.intersection(item.fixturenames):
            item.add_marker("network")
            item.add_marker("slow")
        elif item.path.parent.name in SLOW_FOLDERS:
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.parent.name != "guest")  # they take longest, so they start first


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Without the `network` marker, neither a test nor a command that it runs can download a model."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("network"):
            patch.setattr(needs, "unmarked_test", item.nodeid)
            patch.setenv("HF_HUB_OFFLINE", "1")
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's ntbench cache, but let them share the hub's downloads."""
    users_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{users_cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_core_for_each_worker():
    """The kernels' threads spin while they wait, so parallel tests that all took every core would crawl."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(machine, "usable_cores", lambda: 1)
        yield


@pytest.fixture(scope="session")
def ntbench():
    """Runs the command line as a user would, and fails on any traceback."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "ntbench", *map(str, arguments)]
        finished = subprocess.run(command, capture_output=True, text=True, **{"timeout": 600, **options})
        assert "Traceback" not in finished.stderr, finished.stderr
        return finished

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", layers=8))


@pytest.fixture(scope="session")
def real():
    return open_model(smollm2())
