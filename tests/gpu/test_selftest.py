"""`selftest` on a real GPU. The command forks, so it runs in a process that has not used CUDA."""

import json
import shutil
import subprocess
import sys

import pytest

from ntbench.common.progress import silent
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.planning.machine import find_gpu
from ntbench.engine.selftest.kernel_list import kernel_checks
from ntbench.engine.selftest.kernels import judge
from ntbench.engine.selftest.transfers import transfers

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_gpu(), reason="there is no NVIDIA GPU")]

WITH_OTHER_KERNELS = """
import pathlib, sys
from ntbench.cli import main
from ntbench.engine.backends.cuda import compiler
compiler.KERNELS = pathlib.Path(sys.argv.pop(1))
main()
"""


@pytest.fixture
def launched(monkeypatch):
    from ntbench.engine.backends.cuda.launcher import KernelCache

    launched, function = set(), KernelCache.function

    def recording(self, variant):
        launched.add((variant.kernel, variant.macros))
        return function(self, variant)

    monkeypatch.setattr(KernelCache, "function", recording)
    return launched


@pytest.mark.parametrize("group", [*FORMATS, "others"])
def test_each_check_passes_and_launches_the_variants_that_it_names(device, launched, group):
    def group_of(check):
        return next((word for word in check.name.split() if word in FORMATS), "others")

    checks = [check for check in kernel_checks(device.card) if group_of(check) == group]
    assert checks
    for check in checks:
        launched.clear()
        verdict = judge(check, device)
        assert verdict.status == "pass", (check.name, verdict.seen)
        assert {(variant.kernel, variant.macros) for variant in check.variants} <= launched, check.name


def test_the_check_of_streamed_experts_fetches_them_on_the_gpu(launched):
    with transfers(None, "cuda", lambda name: True, silent) as checks:
        assert dict(checks)["streamed experts"]().status == "pass"
    assert "fetch_experts" in {kernel for kernel, _ in launched}


def test_the_command_passes(ntbench):
    finished = ntbench("selftest", "--json")
    statuses = {check["name"]: check["status"] for check in json.loads(finished.stdout)["checks"]}
    assert finished.returncode == 0, finished.stderr
    assert len(statuses) > 150
    assert statuses["read_memory"] == statuses["streamed model"] == "pass"


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "only"),
    [
        ("gemv_quantized", "which ? pair_scales.y : pair_scales.x", "pair_scales.x", "Q4_K"),
        ("flash_attention_f16", "pdl_wait();", "if (threadIdx.x == 0) __trap();", "heads of 128"),
    ],
    ids=["a wrong result", "a crash"],
)
def test_the_command_names_a_broken_kernel_and_no_other(tmp_path, kernel, right, wrong, only):
    from ntbench.engine.backends.cuda.compiler import KERNELS

    source = shutil.copytree(KERNELS, tmp_path / "kernels") / f"{kernel}.cu"
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    command = [sys.executable, "-c", WITH_OTHER_KERNELS, source.parent, "selftest", "--json", "--only", only]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    print(finished.stderr)
    checks = json.loads(finished.stdout)["checks"]
    assert (finished.returncode, kernel in finished.stderr) == (4, True)
    assert "Traceback" not in finished.stderr
    assert [check["status"] for check in checks] == [
        "fail" if kernel in check["name"] else "pass" for check in checks
    ]
