import pytest

from ntbench.engine.models import open_model
from tests.models import smollm2, tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("decoding") / "tiny.gguf", layers=8))


@pytest.fixture(scope="session")
def real():
    return open_model(smollm2())
