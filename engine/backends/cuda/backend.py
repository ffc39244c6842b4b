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
    NO_EXPERT_VECTORS,
    Addresses,
    AttentionConfig,
    Batch,
    ExpertsConfig,
    ExpertVectors,
    Floats,
    Indices,
    WeightRows,
    Workload,
)
from ntbench.engine.backends.cuda.attention import AttentionLauncher, pack_batch_info
from ntbench.engine.backends.cuda.experts import ExpertsLauncher
from ntbench.engine.backends.cuda.launcher import GraphCache, Launcher
from ntbench.engine.backends.cuda.matmul import MatmulLauncher
from ntbench.engine.backends.cuda.row_ops import RowOpsLauncher
from ntbench.engine.backends.cuda.sizes import ALIGNMENT, Scratch, scratch_sizes, spare_sizes
from ntbench.engine.backends.cuda.tensors import CudaKvCache, CudaMatrix, FusedOp, LazyOperand
from ntbench.engine.backends.cuda.transfers import Transfers
from ntbench.engine.backends.cuda.variants import MOVE_CACHE_ROWS, SHORTLIST, WARP, divide_up
from ntbench.engine.backends.device import SHORTLIST_CLASSES, Device, DeviceBackend, Inbox
from ntbench.engine.backends.mailbox import Mailbox
from ntbench.engine.backends.pointwise import Columns, Pointwise
from ntbench.engine.backends.recurrent import ConvolutionConfig, DeltaRuleConfig


class CudaBackend(DeviceBackend[CudaMatrix, LazyOperand, int, CudaKvCache]):
    def __init__(self, device: Device, launcher: Launcher, workload: Workload) -> None:
        self._device = device
        self._launcher = launcher
        self._workload = workload
        self._tokens = 0
        self._window = workload.window
        sizes = scratch_sizes(workload)
        with ExitStack() as self._held:
            *starts, self._scratch_end = accumulate(sizes, initial=self._zeroed(sum(sizes)))
            self._scratch = Scratch(*starts)
            self._next_vector = self._scratch.vectors
            self._transfers = self._held.enter_context(closing(self._open_transfers()))
            self._graphs = self._held.enter_context(closing(GraphCache(launcher)))
            self._matmul = MatmulLauncher(launcher, workload, self._scratch)
            self._experts = ExpertsLauncher(launcher, workload, self._scratch, self._transfers)
            self._row_ops = RowOpsLauncher(launcher, self._scratch.batch_info)
            self._spares = list(accumulate(spare_sizes(workload), initial=self._scratch.spares))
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
        rows = self._workload.cache_rows(config)
        keys, table_bytes = self._zeroed(config.cache_bytes(rows)), rows * config.row_bytes
        return CudaKvCache(config, keys, keys + table_bytes, rows, keys + 2 * table_bytes)

    def new_state(self, size_bytes: int) -> int:
        return self._zeroed(size_bytes)

    def move_cache_rows(self, caches: Sequence[CudaKvCache], rows: Sequence[int], to: int) -> None:
        for row_bytes, ring_rows in {(cache.config.row_bytes, cache.rows) for cache in caches if rows}:
            alike = [
                cache for cache in caches if (cache.config.row_bytes, cache.rows) == (row_bytes, ring_rows)
            ]
            tables = [address for cache in alike for address in (cache.keys, cache.values)]
            staged = self._transfers.stage(np.array([*tables, *(row % ring_rows for row in rows)], np.uint64))
            row_words = row_bytes // 4
            arguments = struct.pack(
                "PP4i", staged, staged + 8 * len(tables), len(rows), to, row_words, ring_rows
            )
            grid = (divide_up(row_words, MOVE_CACHE_ROWS.threads), len(tables), 1)
            self._launcher.launch(MOVE_CACHE_ROWS, grid, arguments)

    def begin(self, hidden: Floats, batch: Batch) -> CudaMatrix:
        self._tokens = tokens = len(hidden)
        self._workload.check_fit(tokens, batch)
        self._launcher.bind_thread()
        self._transfers.write(pack_batch_info(batch, self._window), self._scratch.batch_info)
        self._transfers.write(np.asarray(hidden, np.float32), self._scratch.residual)
        return CudaMatrix(self._scratch.residual, tokens, self._workload.hidden)

    def spare(self, index: int, columns: int) -> CudaMatrix:
        self._workload.check_spare(index, columns)
        return CudaMatrix(self._spares[index], self._tokens, columns)

    def fill(self, matrix: CudaMatrix, values: Floats) -> None:
        self._transfers.write(np.asarray(values, np.float32), matrix.address)

    def operand(self, x: CudaMatrix, last: int | None = None) -> LazyOperand:
        return LazyOperand.of(x.last_rows(last))

    def rms_norm(self, x: CudaMatrix, weight: int, epsilon: float, last: int | None = None) -> LazyOperand:
        return LazyOperand(FusedOp.RMS_NORM, x.last_rows(last), weight, x.columns, epsilon)

    def new_output(self, operand: LazyOperand, columns: int) -> CudaMatrix:
        out = CudaMatrix(self._scratch.output, operand.tokens, columns)
        self._matmul.materialize_if_aliased(operand, out)
        return out

    def matmul(self, operand: LazyOperand, weights: Sequence[WeightRows], out: CudaMatrix, add: bool) -> None:
        self._matmul.run(operand, weights, out, add)

    def add_bias(self, x: CudaMatrix, bias: int) -> None:
        self._transfers.copy(bias, 0, x, x.columns, add=True)

    def attention(
        self,
        qkv: CudaMatrix,
        cache: CudaKvCache,
        bias: int | None = None,
        norms: Sequence[int] = (),
        sinks: int | None = None,
    ) -> LazyOperand:
        attended = self._attentions[cache.config].run(qkv, cache, bias, norms, sinks)
        return LazyOperand(FusedOp.COPY, attended, attended.address, attended.columns, has_f32=True)

    def convolve(
        self, config: ConvolutionConfig, x: CudaMatrix, taps: int, state: int, out: CudaMatrix
    ) -> None:
        self._row_ops.convolve(config, x, taps, state, out)

    def delta_rule(
        self,
        config: DeltaRuleConfig,
        qkv: CudaMatrix,
        gates: Columns,
        rates: int,
        state: int,
        out: CudaMatrix,
    ) -> None:
        self._row_ops.delta_rule(config, qkv, gates, rates, state, out)

    def pointwise(
        self,
        config: Pointwise,
        out: Columns,
        values: Columns | None = None,
        gates: Columns | None = None,
        weight: int | None = None,
        rescale: int | None = None,
    ) -> None:
        self._row_ops.pointwise(config, out, values, gates, weight, rescale)

    def swiglu(self, gate_up: CudaMatrix) -> LazyOperand:
        return LazyOperand.swiglu(gate_up)

    def route(
        self,
        operand: LazyOperand,
        logits: CudaMatrix,
        config: ExpertsConfig,
        vectors: ExpertVectors = NO_EXPERT_VECTORS,
    ) -> None:
        self._experts.route(operand, logits, config, vectors)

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

    def shortlist(self, logits: CudaMatrix) -> CudaMatrix:
        classes = min(SHORTLIST_CLASSES, logits.columns)
        out = CudaMatrix(self._scratch.operand_f32, logits.rows, 2 * classes)
        arguments = struct.pack("PPii", logits.address, out.address, logits.columns, classes)
        self._launcher.launch(SHORTLIST, (divide_up(classes, WARP), logits.rows, 1), arguments)
        return out

    def download(self, matrix: CudaMatrix) -> Floats:
        return self._transfers.read(matrix)

    def download_operand(self, operand: LazyOperand, meanwhile: Callable[[], None] | None = None) -> Floats:
        return self._transfers.read(self._matmul.as_f32(operand), meanwhile)

    def open_inbox(self, rows: int, columns: int) -> Inbox:
        return self._transfers.open_inbox(rows, columns)

    def receive(self, inbox: Inbox, ranges: Sequence[range], out: CudaMatrix, add: bool) -> None:
        self._transfers.await_host(inbox.filled)
        (rows, pitch), address = inbox.values.shape, inbox.values.ctypes.data
        for columns in ranges:
            to = CudaMatrix(out.address + 4 * columns.start, rows, len(columns))
            self._transfers.copy(address + 4 * columns.start, pitch, to, out.columns, add)

    def replay(self, key: Hashable, operations: Callable[[], CudaMatrix]) -> CudaMatrix:
        # Launched one by one, a kernel that waits for the host could hold up the loading of the next.
        return self._graphs.run((key, self._tokens), operations, at_once=bool(self._workload.experts))

    def close(self) -> None:
        self._held.close()

    def _open_transfers(self) -> Transfers:
        return Transfers(self._device, self._launcher)

    def _zeroed(self, size_bytes: int) -> int:
        address = self._held.enter_context(self._device.allocate(size_bytes))
        runtime.memsetAsync(address, 0, size_bytes, self._launcher.stream)
        return address
