"""The CUDA back end with no GPU behind it. Its real launchers choose kernels, which are only noted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import Floats, WeightRows, Workload
from ntbench.engine.backends.cuda.backend import CudaBackend
from ntbench.engine.backends.cuda.launcher import Grid, Launcher
from ntbench.engine.backends.cuda.matmul import MatmulLauncher
from ntbench.engine.backends.cuda.sizes import ALIGNMENT
from ntbench.engine.backends.cuda.tensors import CudaMatrix, LazyOperand
from ntbench.engine.backends.cuda.transfers import Transfers
from ntbench.engine.backends.cuda.variants import DeviceProperties, Variant
from ntbench.engine.backends.device import Device


class _DryLauncher(Launcher):
    def __init__(self, card: DeviceProperties, launched: list[Variant]) -> None:
        self.card = card
        self._launched = launched

    def bind_thread(self) -> None:
        pass

    def launch(self, variant: Variant, grid: Grid, arguments: bytes) -> None:
        self._launched.append(variant)


class _DryTransfers(Transfers):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def stage(self, array: NDArray[Any]) -> int:
        return ALIGNMENT

    def read(self, matrix: CudaMatrix, meanwhile: object = None) -> Floats:
        """As the uses of experts, this says that one token chose the first."""
        return np.ones((1, 1), np.int32).view(np.float32)

    def close(self) -> None:
        pass


class DryBackend(CudaBackend):
    """Adds each kernel that it would launch to `launched`. What it downloads means nothing."""

    def __init__(self, card: DeviceProperties, workload: Workload, launched: list[Variant]) -> None:
        super().__init__(cast(Device, None), _DryLauncher(card, launched), workload)
        # A GEMM's tile depends on whether its rows fill the GPU, and so on how a tensor is cut. Any rows
        # fill the first of these cards, and none the second.
        extremes = (_DryLauncher(replace(card, multiprocessors=count), launched) for count in (1, 2**40))
        self._matmuls = [MatmulLauncher(launcher, workload, self._scratch) for launcher in extremes]

    def matmul(self, operand: LazyOperand, weights: Sequence[WeightRows], out: CudaMatrix, add: bool) -> None:
        for launcher in self._matmuls if operand.tokens > 1 else self._matmuls[:1]:
            launcher.run(operand, weights, out, add)

    def _open_transfers(self) -> Transfers:
        return _DryTransfers(self._launcher)

    def _zeroed(self, size_bytes: int) -> int:
        return ALIGNMENT
