import pytest

from ntbench.engine.models import open_model
from ntbench.engine.staging import writer
from tests.engine.staging.images import Images
from tests.models import tiny_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("models") / "first.gguf", layers=1))


@pytest.fixture(scope="package")
def other_model(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("models") / "other.gguf", "q4_0", layers=1, seed=1))


@pytest.fixture
def images(tmp_path):
    with Images(tmp_path) as images:
        yield images


@pytest.fixture
def bandwidths(monkeypatch):
    """Stands in for the second of measuring: the first drive is three times as fast as the others."""
    monkeypatch.setattr(writer, "measure_bandwidths", lambda volumes, _: [3e9] + [1e9] * (len(volumes) - 1))
