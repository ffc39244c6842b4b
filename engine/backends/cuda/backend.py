"""A transformer's operations on an NVIDIA GPU."""

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate

import numpy as np
from cupy.cuda import runtime

from ntbench.common.sizes import round_up
from ntbench.engine.backends.base import (
    Addresses,
    AttentionConfig,
    Batch,
    ExpertsConfig,
    Floats,
    Indices,
    WeightRows,
    Workload,
)
from ntbench.engine.backends.cuda.attention import AttentionLauncher, pack_batch_info
from ntbench.engine.backends.cuda.experts import ExpertsLauncher
from ntbench.engine.backends.cuda.launcher import GraphCache, Launcher
from ntbench.engine.backends.cuda.matmul import MatmulLauncher
from ntbench.engine.backends.cuda.sizes import ALIGNMENT, Scratch, scratch_sizes
from ntbench.engine.backends.cuda.tensors import CudaKvCache, CudaMatrix, FusedOp, LazyOperand
from ntbench.engine.backends.cuda.transfers import Transfers
from ntbench.engine.backends.cuda.variants import MOVE_CACHE_ROWS, divide_up
from ntbench.engine.backends.device import Device, DeviceBackend
from ntbench.engine.backends.mailbox import Mailbox


class CudaBackend(DeviceBackend[CudaMatrix, LazyOperand, int, CudaKvCache]):
    def __init__(self, device: Device, launcher: Launcher, workload: Workload) -> None:
        self._device = device
        self._launcher = launcher
        self._workload = workload
        self._tokens = 0
        sizes = scratch_sizes(workload)
        with ExitStack() as self._held:
            *starts, self._scratch_end = accumulate(sizes, initial=self._zeroed(sum(sizes)))
            self._scratch = Scratch(*starts)
            self._next_vector = self._scratch.vectors
            self._transfers = self._held.enter_context(closing(Transfers(device, launcher)))
            self._graphs = self._held.enter_context(closing(GraphCache(launcher)))
            self._matmul = MatmulLauncher(launcher, workload, self._scratch)
            self._experts = ExpertsLauncher(launcher, workload, self._scratch, self._transfers)
            self._attentions = {}
            for config in dict.fromkeys(workload.attentions):
                # In cycles per position and as float64, so that angles stay exact at long positions.
                inv_freq = self.vector((np.array(config.inv_freq) / math.tau).view(np.float32))
                self._attentions[config] = AttentionLauncher(
                    launcher, workload, self._scratch, config, inv_freq
                )
            self._held = self._held.pop_all()

    def vector(self, values: Floats) -> int:
        address = self._next_vector
        self._next_vector += round_up(4 * len(values), ALIGNMENT)
        if self._next_vector > self._scratch_end:
            raise ValueError("more vectors than the workload has")
        self._transfers.write(np.asarray(values, np.float32), address)
        return address

    def new_cache(self, config: AttentionConfig) -> CudaKvCache:
        size_bytes = config.cache_bytes(self._workload.context)
        keys = self._zeroed(size_bytes)
        return CudaKvCache(config, keys, keys + size_bytes // 2)

    def move_cache_rows(self, caches: Sequence[CudaKvCache], rows: Sequence[int], to: int) -> None:
        for kv_width in {cache.config.kv_width for cache in caches if rows}:
            alike = [cache for cache in caches if cache.config.kv_width == kv_width]
            tables = [address for cache in alike for address in (cache.keys, cache.values)]
            staged = self._transfers.stage(np.array([*tables, *rows], np.uint64))
            row_words = kv_width // 2
            arguments = struct.pack("PPiii4x", staged, staged + 8 * len(tables), len(rows), to, row_words)
            grid = (divide_up(row_words, MOVE_CACHE_ROWS.threads), len(tables), 1)
            self._launcher.launch(MOVE_CACHE_ROWS, grid, arguments)

    def begin(self, hidden: Floats, batch: Batch) -> CudaMatrix:
        self._tokens = tokens = len(hidden)
        self._workload.check_fit(tokens, batch)
        runtime.setDevice(0)  # this may be the thread's first use of CUDA
        self._transfers.write(pack_batch_info(batch), self._scratch.batch_info)
        self._transfers.write(np.asarray(hidden, np.float32), self._scratch.residual)
        return CudaMatrix(self._scratch.residual, tokens, self._workload.hidden)

    def rms_norm(self, x: CudaMatrix, weight: int, epsilon: float, last: int | None = None) -> LazyOperand:
        if last is not None:
            x = CudaMatrix(x.address + 4 * (x.rows - last) * x.columns, last, x.columns)
        return LazyOperand(FusedOp.RMS_NORM, x, weight, x.columns, epsilon)

    def new_output(self, operand: LazyOperand, columns: int) -> CudaMatrix:
        out = CudaMatrix(self._scratch.output, operand.tokens, columns)
        self._matmul.materialize_if_aliased(operand, out)
        return out

    def matmul(self, operand: LazyOperand, weights: Sequence[WeightRows], out: CudaMatrix, add: bool) -> None:
        self._matmul.run(operand, weights, out, add)

    def add_bias(self, x: CudaMatrix, bias: int) -> None:
        self._transfers.copy(bias, 0, x, x.columns, add=True)

    def attention(
        self, qkv: CudaMatrix, cache: CudaKvCache, bias: int | None = None, qk_norms: Sequence[int] = ()
    ) -> LazyOperand:
        attended = self._attentions[cache.config].run(qkv, cache, bias, qk_norms)
        return LazyOperand(FusedOp.COPY, attended, attended.address, attended.columns, has_f32=True)

    def swiglu(self, gate_up: CudaMatrix) -> LazyOperand:
        return LazyOperand.swiglu(gate_up)

    def route(self, operand: LazyOperand, logits: CudaMatrix, config: ExpertsConfig) -> None:
        self._experts.route(operand, logits, config)

    def chosen_experts(self) -> Indices:
        return self._experts.chosen()

    def expert_uses(self) -> Indices:
        return self._experts.uses()

    def add_experts(self, x: CudaMatrix, experts: Indices, slices: Addresses) -> None:
        self._experts.add(x, experts, slices)

    def add_resident_experts(self, x: CudaMatrix, first_slices: Sequence[int]) -> None:
        self._experts.add_resident(x, first_slices)

    def add_served_experts(self, x: CudaMatrix, mailbox: Mailbox) -> None:
        self._experts.add_served(x, mailbox)

    def download(self, matrix: CudaMatrix) -> Floats:
        return self._transfers.read(matrix)

    def download_operand(self, operand: LazyOperand) -> Floats:
        return self._transfers.read(self._matmul.as_f32(operand))

    def upload_columns(self, values: Floats, out: CudaMatrix, first_output: int, add: bool) -> None:
        self._transfers.write_rows(values, out.address + 4 * first_output, out.columns, add)

    def replay(self, key: Hashable, operations: Callable[[], CudaMatrix]) -> CudaMatrix:
        # Launched one by one, a kernel that waits for the host could hold up the loading of the next.
        return self._graphs.run((key, self._tokens), operations, at_once=bool(self._workload.experts))

    def close(self) -> None:
        self._held.close()

    def _zeroed(self, size_bytes: int) -> int:
        address = self._held.enter_context(self._device.allocate(size_bytes))
        runtime.memsetAsync(address, 0, size_bytes, self._launcher.stream)
        return address
