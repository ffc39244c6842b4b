"""That the GPU's checks cover what a run could launch. No GPU is needed."""

from importlib.util import find_spec
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from ntbench.engine.backends.base import WeightRows, Workload
from ntbench.engine.backends.cuda import variants
from ntbench.engine.backends.cuda.sizes import Scratch
from ntbench.engine.backends.cuda.tensors import CudaMatrix, FusedOp, LazyOperand
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.selftest import cases
from ntbench.engine.selftest.kernel_list import kernel_checks
from tests import needs
from tests.gpu.conftest import GEFORCE
from tests.gpu.test_cuda_build import CARDS

each_card = pytest.mark.parametrize("card", [*CARDS, GEFORCE["gtx1650"]], ids=lambda card: card.target)


def builds(some):
    return {(variant.kernel, variant.macros) for variant in some}


def launched_by(card, block_format, rows, columns, tokens, exact=False, swiglu=False):
    """What the real launcher chooses for a matmul."""
    if not find_spec("cupy"):
        needs.missing("CuPy is not installed: add the extra cuda12 or cuda13")
    from ntbench.engine.backends.cuda.matmul import MatmulLauncher

    launched = []
    launcher = SimpleNamespace(card=card, launch=lambda variant, grid, arguments: launched.append(variant))
    workload = Workload(columns, columns, rows, (), (), tokens, tokens, exact)
    operand = LazyOperand(
        FusedOp.SWIGLU if swiglu else FusedOp.RMS_NORM, CudaMatrix(0, tokens, columns), 0, columns
    )
    weights, out = WeightRows(0, block_format, rows, columns, 0), CudaMatrix(2**40, tokens, rows)
    MatmulLauncher(launcher, workload, Scratch(*[0] * len(Scratch._fields))).run(
        operand, [weights], out, False
    )
    return builds(launched)


def test_every_cuda_kernel_has_a_check():
    checked = {variant.kernel for check in kernel_checks(CARDS[3]) for variant in check.variants}
    kernels = {path.stem for path in Path(variants.__file__).with_name("kernels").glob("*.cu")}
    # fetch_experts runs in the check of streamed experts.
    assert checked | {"read_memory", "fetch_experts"} == kernels


@each_card
def test_the_checks_launch_every_matmul_variant_that_a_model_could(card):
    checked = set()
    for check in kernel_checks(card):
        if getattr(check.case, "func", None) is cases.matmuls:
            block_format, shapes = check.case.args
            for shape in shapes:
                assert builds(check.variants) <= launched_by(card, block_format, *shape), (check.name, shape)
            checked |= builds(check.variants)
    widths = (576, 896, 4096, 8192, 11008, 14336, 18944, 28672, 53248)
    shapes = product(FORMATS.values(), (64, 128256), widths, (1, 2, 16, 17, 64, 512))
    for block_format, rows, columns, tokens in shapes:
        if columns % block_format.block_weights == 0:
            unchecked = launched_by(card, block_format, rows, columns, tokens) - checked
            assert unchecked <= builds([variants.PREPARE_F32])
