"""Every target is a ratio of two figures from the same run. All of them are listed at the end."""

import math
from functools import cache
from pathlib import Path

import pytest

from ntbench.engine.models import open_model
from ntbench.engine.planning.machine import find_gpu
from ntbench.engine.synth.recipes import write_synthetic

_LINES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--models", type=Path, help="A folder in which models are kept between runs.")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("targets")
    for line in config.stash.get(_LINES, []):
        terminalreporter.line(line)


@pytest.fixture(scope="session")
def models_folder(request, tmp_path_factory):
    return request.config.getoption("--models") or tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def synthetic(models_folder):
    """Opens a synthetic model such as ("8b", "q8_0"), after writing it if it is not there."""

    @cache
    def model(size, quant, layers=None):
        path = models_folder / ("-".join(map(str, filter(None, (size, quant, layers)))) + ".gguf")
        if not path.exists():
            write_synthetic(path, size, quant.upper(), layers)
        return open_model(path)

    return model


@pytest.fixture
def gpu():
    return find_gpu() or pytest.skip("there is no NVIDIA GPU")


@pytest.fixture
def target(request):
    """Records a figure. One that is outside its bounds fails the benchmark, once all have been taken."""
    missed = []

    def record(name, value, *, at_least=-math.inf, at_most=math.inf):
        limits = ((">=", at_least), ("<=", at_most))
        bounds = ", ".join(f"{sign} {bound}" for sign, bound in limits if math.isfinite(bound))
        line = f"{request.node.name}: {name} = {value:.4g}" + (f" (target {bounds})" if bounds else "")
        if not at_least <= value <= at_most:
            line += " MISSED"
            missed.append(line)
        request.config.stash.setdefault(_LINES, []).append(line)

    yield record
    assert not missed
