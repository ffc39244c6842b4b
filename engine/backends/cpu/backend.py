"""The back end's operations, as calls of the compiled kernels on fixed scratch memory."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ntbench.common.sizes import round_up
from ntbench.engine.backends.base import AttentionConfig, Backend, Batch, Floats, WeightRows, Workload
from ntbench.engine.backends.cpu import library, steps
from ntbench.engine.backends.cpu.cache import LayerCache
from ntbench.engine.backends.memory import HostBuffer

FLOAT_BYTES = 4
# A search over skipped blocks makes new keys without end.
MOST_RECORDINGS = 64


@dataclass(slots=True)
class Matrix:
    memory: HostBuffer
    rows: int
    columns: int
    quantized: bool = False  # whether an operand's int8 copy has been made

    def values(self) -> Floats:
        size_bytes = self.rows * self.columns * FLOAT_BYTES
        return self.memory.bytes[:size_bytes].view(np.float32).reshape(self.rows, self.columns)


@dataclass(frozen=True, slots=True)
class Vector:
    values: Floats
    address: int


class _RopeTable:
    """The cosines and sines of a pass, shared by the layers with one attention config."""

    def __init__(self, config: AttentionConfig, batch: int) -> None:
        self._inv_freq = np.array(config.inv_freq, np.float64)
        self._cosines, self._sines = np.empty((2, batch, config.head_size // 2), np.float32)
        self.inputs = steps.Pass(cosines=self._cosines.ctypes.data, sines=self._sines.ctypes.data)

    def set_batch(self, batch: Batch, mask: NDArray[np.bool_] | None) -> None:
        self.inputs.start = batch.start
        self.inputs.mask, self.inputs.mask_width = (
            (None, 0) if mask is None else (mask.ctypes.data, mask.shape[1])
        )
        # In float32, an angle at position 100,000 would be off by a hundredth of a radian.
        angles = np.multiply.outer(batch.positions, self._inv_freq)
        self._cosines[: len(angles)], self._sines[: len(angles)] = np.cos(angles), np.sin(angles)


class CpuBackend(Backend[Matrix, Matrix, Vector, LayerCache]):
    """Scratch memory is sized for the largest batch, but takes RAM only as far as it is used."""

    def __init__(self, workload: Workload, threads: int) -> None:
        self._workload = workload
        self._threads = threads
        self._library = library.best()
        batch = workload.batch
        self._residual = HostBuffer(batch * workload.hidden * FLOAT_BYTES)
        self._operand = HostBuffer(batch * workload.widest_input * FLOAT_BYTES)
        self._quantized = HostBuffer(steps.quantized_bytes(batch, workload.widest_input))
        self._output = HostBuffer(batch * workload.widest_output * FLOAT_BYTES)
        score_rows = round_up(workload.context, steps.KEY_TILE)
        self._scores = HostBuffer(threads * steps.QUERY_TILE * score_rows * FLOAT_BYTES)
        self._rope_tables = {config: _RopeTable(config, batch) for config in set(workload.attentions)}
        self._tokens = 0
        self._recorded_steps: list[steps.Step] | None = None
        self._recordings: OrderedDict[Hashable, tuple[steps.Recording, Matrix]] = OrderedDict()

    def vector(self, values: Floats) -> Vector:
        copy = np.array(values, np.float32)
        return Vector(copy, copy.ctypes.data)

    def new_cache(self, config: AttentionConfig) -> LayerCache:
        return LayerCache(config, self._workload.context)

    def move_cache_rows(self, caches: Sequence[LayerCache], rows: Sequence[int], to: int) -> None:
        sources, targets = np.array(rows, np.intp), np.arange(to, to + len(rows))
        for cache in caches:
            cache.move(sources, targets)

    def begin(self, hidden: Floats, batch: Batch) -> Matrix:
        self._tokens = tokens = len(hidden)
        self._workload.check_fit(tokens, batch)
        self._mask = None if batch.mask is None else np.array(batch.mask, np.bool_, order="C")
        for table in self._rope_tables.values():
            table.set_batch(batch, self._mask)
        x = Matrix(self._residual, tokens, self._workload.hidden)
        x.values()[:] = hidden
        return x

    def rms_norm(self, x: Matrix, weight: Vector, epsilon: float, last: int | None = None) -> Matrix:
        out = Matrix(self._operand, x.rows if last is None else last, x.columns)
        first = x.memory.address + (x.rows - out.rows) * x.columns * FLOAT_BYTES
        addresses = (first, weight.address, out.memory.address)
        self._run(steps.RmsNorm(self._threads, out.rows, out.columns, *addresses, epsilon))
        return out

    def new_output(self, operand: Matrix, columns: int) -> Matrix:
        return Matrix(self._output, operand.rows, columns)

    def matmul(self, operand: Matrix, weights: Sequence[WeightRows], out: Matrix, add: bool) -> None:
        x = (self._threads, operand.rows, operand.columns, operand.memory.address)
        step = steps.Multiply(*x, out=out.memory.address, out_stride=out.columns, add=add)
        step.set_weights(weights, out.columns)
        if not self._workload.exact and steps.any_quantized(weights):
            step.quantized = self._quantized.address
            if not operand.quantized:
                self._run(steps.Quantize(*x, self._quantized.address))
                operand.quantized = True
        self._run(step)

    def attention(
        self, qkv: Matrix, cache: LayerCache, bias: Vector | None = None, qk_norms: Sequence[Vector] = ()
    ) -> Matrix:
        config = cache.config
        out = Matrix(self._operand, qkv.rows, config.query_width)
        step = steps.Attention(
            threads=self._threads,
            tokens=qkv.rows,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            cache_rows=cache.rows,
            value_width=cache.value_width,
            rope_halves=config.rope_style == "halves",
            this_pass=ctypes.addressof(self._rope_tables[config].inputs),
            qkv=qkv.memory.address,
            keys=cache.keys_address,
            values=cache.values_address,
            scores=self._scores.address,
            out=out.memory.address,
            epsilon=config.norm_epsilon,
        )
        if bias:
            step.bias = bias.address
        if qk_norms:
            step.query_norm, step.key_norm = (norm.address for norm in qk_norms)
        self._run(step)
        return out

    def swiglu(self, gate_up: Matrix) -> Matrix:
        out = Matrix(self._operand, gate_up.rows, gate_up.columns // 2)
        self._run(
            steps.Swiglu(self._threads, out.rows, out.columns, gate_up.memory.address, out.memory.address)
        )
        return out

    def add_bias(self, x: Matrix, bias: Vector) -> None:
        self._run(steps.AddBias(self._threads, x.rows, x.columns, x.memory.address, bias.address))

    def download(self, matrix: Matrix) -> Floats:
        return matrix.values().copy()

    def replay(self, key: Hashable, operations: Callable[[], Matrix]) -> Matrix:
        key = (key, self._tokens)
        if key in self._recordings:
            self._recordings.move_to_end(key)
            recording, result = self._recordings[key]
            recording.run()
            return result
        recorded: list[steps.Step] = []
        self._recorded_steps = recorded
        try:
            result = operations()
        finally:
            self._recorded_steps = None
        self._recordings[key] = (steps.Recording(self._library, recorded), result)
        if len(self._recordings) > MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        return result

    def close(self) -> None:
        self._recordings.clear()

    def _run(self, step: steps.Step) -> None:
        step.run(self._library)
        if self._recorded_steps is not None:
            self._recorded_steps.append(step)
