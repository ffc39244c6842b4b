import pytest

from ntbench.engine.planning.machine import find_gpu

pytest.register_assert_rewrite("tests.engine.backends.contract")


@pytest.fixture(scope="module")
def device():
    if not find_gpu():
        pytest.skip("there is no NVIDIA GPU")
    from ntbench.engine.backends.cuda.device import open_device

    with open_device() as opened:
        yield opened
