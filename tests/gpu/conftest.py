import pytest

from ntbench.common.sizes import KIB
from ntbench.engine.backends.cuda.variants import DeviceProperties
from ntbench.engine.planning.machine import find_gpu

pytest.register_assert_rewrite("tests.engine.backends.contract")


# The PTX for an architecture runs on any later GPU. The driver enforces the limit on shared memory.
GEFORCE = {
    "gtx1650": DeviceProperties("compute_75", 14, 64 * KIB, supports_pdl=False),
    "rtx3090": DeviceProperties("compute_86", 82, 99 * KIB, supports_pdl=False),
    # sm_120 takes the paths of sm_90 in ptx.cuh.
    "rtx5080": DeviceProperties("compute_90", 84, 99 * KIB, supports_pdl=True),
}


def pytest_addoption(parser):
    parser.addoption("--card", choices=GEFORCE, help="Run the GPU tests within this GeForce card's limits.")


@pytest.fixture(scope="module", autouse=True)
def card_limits(request):
    with pytest.MonkeyPatch.context() as patch:
        if (name := request.config.getoption("--card", None)) and find_gpu():
            from ntbench.engine.backends.cuda import device

            patch.setattr(device, "_query_properties", lambda: GEFORCE[name])
        yield


@pytest.fixture(scope="module")
def device():
    if not find_gpu():
        pytest.skip("there is no NVIDIA GPU")
    from ntbench.engine.backends.cuda.device import open_device

    with open_device() as opened:
        yield opened
