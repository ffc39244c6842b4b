"""Matmuls that the pool's threads run while the caller does something else."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import Floats, WeightRows
from ntbench.engine.backends.cpu import library, ops

# Between two matmuls a GPU may run several layers. Waking the threads would cost as much again.
_AWAKE_NS = ctypes.c_int64(5_000_000)
# While the GPU has its turn, each thread fetches this much of its next weights into its cache.
_AHEAD_BYTES = ctypes.c_size_t(3 << 19)


class PreparedMatmul:
    """All of a call that stays the same from token to token."""

    def __init__(self, weights: Sequence[WeightRows]) -> None:
        self.width = max(rows.first_output + rows.rows for rows in weights)
        self.quantized = ops.any_quantized(weights)
        self.op = ops.MatmulOp(columns=weights[0].columns, out_stride=self.width)
        self.op.set_weights(weights, self.width)
        self.following: ops.MatmulOp | None = None  # what came next, the last time


class BackgroundMatmuls:
    """One at a time. The weights and the output must stay until `finish` has returned."""

    def __init__(self, threads: int, exact: bool) -> None:
        self.busy_s = 0.0
        self._threads, self._exact = threads, exact
        self._library = library.best()
        self._quantized = np.empty(0, np.uint8)
        self._running: tuple[object, ...] = ()  # what the threads read
        self._elapsed_ns = ctypes.c_int64()
        self._last: PreparedMatmul | None = None

    def start(self, matmul: PreparedMatmul, x: Floats, out: Floats, done: NDArray[np.uint32]) -> None:
        """Write `x @ w.T` into `out`, and then 1 into `done`."""
        self.finish()
        op, x = matmul.op, np.ascontiguousarray(x, np.float32)
        if x.shape[1] != op.columns or out.shape != (len(x), matmul.width):
            raise ValueError(f"{x.shape} and {out.shape} do not fit a matmul of {op.columns} columns")
        op.threads, op.tokens, op.x, op.out = self._threads, len(x), x.ctypes.data, out.ctypes.data
        if matmul.quantized and not self._exact:
            if len(self._quantized) < (size_bytes := ops.quantized_bytes(*x.shape)):
                self._quantized = np.empty(size_bytes, np.uint8)
            op.quantized = self._quantized.ctypes.data
            ops.QuantizeOp(1, op.tokens, op.columns, op.x, op.quantized).run(self._library)
        self._running = (matmul, x)
        self._library.keep_workers_awake(_AWAKE_NS)
        following = matmul.following and ctypes.byref(matmul.following)
        outputs = (ctypes.c_void_p(done.ctypes.data), ctypes.byref(self._elapsed_ns))
        self._library.start_matmul(ctypes.byref(op), *outputs, following, _AHEAD_BYTES)
        if self._last:
            self._last.following = op
        self._last = matmul

    def finish(self) -> None:
        """Help with the running one, if there is one, and wait for its end."""
        if self._running:
            self._library.finish_parallel()
            self._running = ()
            self.busy_s += self._elapsed_ns.value / 1e9
