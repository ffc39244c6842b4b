"""The back end's operations, as calls of the compiled kernels on fixed scratch memory."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntbench.common.sizes import round_up
from ntbench.engine.backends.base import (
    Addresses,
    AttentionConfig,
    Backend,
    Batch,
    ExpertsConfig,
    Floats,
    Indices,
    WeightRows,
    Workload,
)
from ntbench.engine.backends.cpu import library, ops
from ntbench.engine.backends.cpu.experts import ExpertScratch
from ntbench.engine.backends.cpu.ops import FLOAT_BYTES
from ntbench.engine.backends.memory import HostBuffer

# A search over skipped sublayers makes an unbounded number of keys.
MAX_RECORDINGS = 64


@dataclass(slots=True)
class CpuMatrix:
    memory: HostBuffer
    rows: int
    columns: int
    quantized: bool = False  # whether an operand's int8 copy has been made

    def values(self) -> Floats:
        size_bytes = self.rows * self.columns * FLOAT_BYTES
        return self.memory.bytes[:size_bytes].view(np.float32).reshape(self.rows, self.columns)


@dataclass(frozen=True, slots=True)
class CpuVector:
    values: Floats
    address: int


class CpuKvCache:
    """Keys are transposed in tiles, so that a SIMD vector holds one element of consecutive rows."""

    def __init__(self, config: AttentionConfig, context: int) -> None:
        self.config = config
        heads, size = config.kv_heads, config.head_size
        self.rows = round_up(context, ops.KEY_TILE)
        self.value_width = round_up(size, ops.WIDEST_VECTOR)
        key_count, value_count = heads * self.rows * size, heads * self.rows * self.value_width
        memory = HostBuffer(2 * (key_count + value_count))
        f16 = memory.bytes.view(np.uint16)
        self._keys = f16[:key_count].reshape(heads, -1, size, ops.KEY_TILE)
        self._values = f16[key_count : key_count + value_count].reshape(heads, self.rows, -1)
        self.keys_address = memory.address
        self.values_address = memory.address + self._keys.nbytes

    def move(self, sources: NDArray[np.intp], targets: NDArray[np.intp]) -> None:
        moved = self._keys[:, sources // ops.KEY_TILE, :, sources % ops.KEY_TILE]
        self._keys[:, targets // ops.KEY_TILE, :, targets % ops.KEY_TILE] = moved
        self._values[:, targets] = self._values[:, sources]


class _RopeTable:
    """The cosines and sines of a pass, shared by the layers with one attention config."""

    def __init__(self, config: AttentionConfig, batch: int) -> None:
        self._inv_freq = np.array(config.inv_freq, np.float64)
        self._cosines, self._sines = np.empty((2, batch, config.head_size // 2), np.float32)
        self.inputs = ops.BatchInputs(cosines=self._cosines.ctypes.data, sines=self._sines.ctypes.data)

    def set_batch(self, batch: Batch, mask: NDArray[np.bool_] | None) -> None:
        self.inputs.start = batch.start
        self.inputs.mask = None if mask is None else mask.ctypes.data
        self.inputs.mask_width = 0 if mask is None else mask.shape[1]
        # In float32, an angle at position 100,000 would be off by a hundredth of a radian.
        angles = np.multiply.outer(batch.positions, self._inv_freq)
        self._cosines[: len(angles)], self._sines[: len(angles)] = np.cos(angles), np.sin(angles)


class _Routing:
    """The latest choice of experts, and the calls that make and follow it."""

    def __init__(self, workload: Workload, threads: int) -> None:
        self._threads = threads
        choices = workload.most_tokens * max(config.used for config in workload.experts)
        self._scratch = ExpertScratch(set(workload.experts), choices, threads, workload.exact)
        self._chosen, self._weights = np.empty(choices, np.int32), np.empty(choices, np.float32)
        self._choices = np.empty((choices, 2), np.uint32)
        self._starts = np.empty(max(config.count for config in workload.experts) + 1, np.uint32)
        self._addresses = [
            array.ctypes.data for array in (self._chosen, self._weights, self._choices, self._starts)
        ]

    def route(self, operand: CpuMatrix, logits: CpuMatrix, config: ExpertsConfig) -> ops.RouteOp:
        self._operand, self._config, self._mlps = operand, config, self._scratch.mlps[config]
        sizes = (self._threads, operand.rows, config.count, config.used, config.normalize)
        return ops.RouteOp(*sizes, logits.memory.address, *self._addresses)

    def chosen(self) -> Indices:
        return self._chosen[: self._operand.rows * self._config.used].reshape(self._operand.rows, -1).copy()

    def add(self, x: CpuMatrix, experts: list[int] | None, slices: Sequence[int]) -> ops.AddExpertsOp:
        """With no `experts` it adds them all, and `slices` are those of the first."""
        operand, count = self._operand, self._config.count
        inputs = (ctypes.addressof(self._mlps), operand.rows, operand.memory.address)
        op = ops.AddExpertsOp(*inputs, x.memory.address, *self._addresses[2:], count)
        op.slices = (ctypes.c_uint64 * len(slices))(*slices)
        if experts is not None:
            if len(slices) != 3 * len(experts) or not all(0 <= expert < count for expert in experts):
                raise ValueError(f"experts {experts} must be below {count}, with three slices each")
            op.expert_count, op.experts = len(experts), (ctypes.c_int32 * len(experts))(*experts)
        return op


class CpuBackend(Backend[CpuMatrix, CpuMatrix, CpuVector, CpuKvCache]):
    """Scratch memory is sized for the largest batch, but takes RAM only as far as it is used."""

    def __init__(self, workload: Workload, threads: int) -> None:
        self._workload = workload
        self._threads = threads
        self._library = library.best()
        batch = workload.most_tokens
        self._residual = HostBuffer(batch * workload.hidden * FLOAT_BYTES)
        self._operand = HostBuffer(batch * workload.widest_input * FLOAT_BYTES)
        self._quantized = HostBuffer(ops.quantized_bytes(batch, workload.widest_input))
        self._output = HostBuffer(workload.output_floats * FLOAT_BYTES)
        score_rows = round_up(workload.context, ops.KEY_TILE)
        self._scores = HostBuffer(threads * ops.QUERY_TILE * score_rows * FLOAT_BYTES)
        self._rope_tables = {config: _RopeTable(config, batch) for config in set(workload.attentions)}
        if workload.experts:
            self._routing = _Routing(workload, threads)
        self._tokens = 0
        self._recorded_ops: list[ops.Op] | None = None
        self._recordings: OrderedDict[Hashable, tuple[ops.Recording, CpuMatrix]] = OrderedDict()

    def vector(self, values: Floats) -> CpuVector:
        copy = np.array(values, np.float32)
        return CpuVector(copy, copy.ctypes.data)

    def new_cache(self, config: AttentionConfig) -> CpuKvCache:
        return CpuKvCache(config, self._workload.context)

    def move_cache_rows(self, caches: Sequence[CpuKvCache], rows: Sequence[int], to: int) -> None:
        sources, targets = np.array(rows, np.intp), np.arange(to, to + len(rows))
        for cache in caches:
            cache.move(sources, targets)

    def begin(self, hidden: Floats, batch: Batch) -> CpuMatrix:
        self._tokens = tokens = len(hidden)
        self._workload.check_fit(tokens, batch)
        self._mask = None if batch.mask is None else np.array(batch.mask, np.bool_, order="C")
        for table in self._rope_tables.values():
            table.set_batch(batch, self._mask)
        x = CpuMatrix(self._residual, tokens, self._workload.hidden)
        x.values()[:] = hidden
        return x

    def rms_norm(self, x: CpuMatrix, weight: CpuVector, epsilon: float, last: int | None = None) -> CpuMatrix:
        out = CpuMatrix(self._operand, x.rows if last is None else last, x.columns)
        first = x.memory.address + (x.rows - out.rows) * x.columns * FLOAT_BYTES
        addresses = (first, weight.address, out.memory.address)
        self._run(ops.RmsNormOp(self._threads, out.rows, out.columns, *addresses, epsilon))
        return out

    def new_output(self, operand: CpuMatrix, columns: int) -> CpuMatrix:
        return CpuMatrix(self._output, operand.rows, columns)

    def matmul(self, operand: CpuMatrix, weights: Sequence[WeightRows], out: CpuMatrix, add: bool) -> None:
        x = (self._threads, operand.rows, operand.columns, operand.memory.address)
        op = ops.MatmulOp(*x, out=out.memory.address, out_stride=out.columns, add=add)
        op.set_weights(weights, out.columns)
        if not self._workload.exact and ops.any_quantized(weights):
            op.quantized = self._quantized.address
            if not operand.quantized:
                self._run(ops.QuantizeOp(*x, self._quantized.address))
                operand.quantized = True
        self._run(op)

    def attention(
        self,
        qkv: CpuMatrix,
        cache: CpuKvCache,
        bias: CpuVector | None = None,
        qk_norms: Sequence[CpuVector] = (),
    ) -> CpuMatrix:
        config = cache.config
        out = CpuMatrix(self._operand, qkv.rows, config.query_width)
        op = ops.AttentionOp(
            threads=self._threads,
            tokens=qkv.rows,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            cache_rows=cache.rows,
            value_width=cache.value_width,
            rope_halves=config.rope_style == "halves",
            batch=ctypes.addressof(self._rope_tables[config].inputs),
            qkv=qkv.memory.address,
            keys=cache.keys_address,
            values=cache.values_address,
            scores=self._scores.address,
            out=out.memory.address,
            epsilon=config.norm_epsilon,
            scale=config.score_scale,
        )
        if bias:
            op.bias = bias.address
        if qk_norms:
            op.query_norm, op.key_norm = (norm.address for norm in qk_norms)
        self._run(op)
        return out

    def swiglu(self, gate_up: CpuMatrix) -> CpuMatrix:
        out = CpuMatrix(self._operand, gate_up.rows, gate_up.columns // 2)
        addresses = (gate_up.memory.address, out.memory.address)
        self._run(ops.SwigluOp(self._threads, out.rows, out.columns, *addresses))
        return out

    def add_bias(self, x: CpuMatrix, bias: CpuVector) -> None:
        self._run(ops.AddBiasOp(self._threads, x.rows, x.columns, x.memory.address, bias.address))

    def route(self, operand: CpuMatrix, logits: CpuMatrix, config: ExpertsConfig) -> None:
        self._run(self._routing.route(operand, logits, config))

    def chosen_experts(self) -> Indices:
        return self._routing.chosen()

    def add_experts(self, x: CpuMatrix, experts: Indices, slices: Addresses) -> None:
        self._run(self._routing.add(x, experts.tolist(), slices.ravel().tolist()))

    def add_resident_experts(self, x: CpuMatrix, first_slices: Sequence[int]) -> None:
        self._run(self._routing.add(x, None, first_slices))

    def download(self, matrix: CpuMatrix) -> Floats:
        return matrix.values().copy()

    def replay(self, key: Hashable, operations: Callable[[], CpuMatrix]) -> CpuMatrix:
        key = (key, self._tokens)
        if key in self._recordings:
            self._recordings.move_to_end(key)
            recording, result = self._recordings[key]
            recording.run()
            return result
        recorded: list[ops.Op] = []
        self._recorded_ops = recorded
        try:
            result = operations()
        finally:
            self._recorded_ops = None
        self._recordings[key] = (ops.Recording(self._library, recorded), result)
        if len(self._recordings) > MAX_RECORDINGS:
            self._recordings.popitem(last=False)
        return result

    def close(self) -> None:
        self._recordings.clear()

    def _run(self, op: ops.Op) -> None:
        op.run(self._library)
        if self._recorded_ops is not None:
            self._recorded_ops.append(op)
