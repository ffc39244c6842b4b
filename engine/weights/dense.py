"""Multiplies by a model's weights wherever they lie, so that the forward pass never learns their tier."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ntbench.engine.backends.base import Backend, WeightRows, Workload
from ntbench.engine.backends.cpu import kernels
from ntbench.engine.backends.device import DeviceBackend
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model, Sublayer
from ntbench.engine.planning.placement import Piece, Plan
from ntbench.engine.sources.files import ModelFiles
from ntbench.engine.weights.pipeline import Pipeline
from ntbench.engine.weights.timeline import Timeline

# A larger batch is bound by arithmetic, which the GPU does faster even after an upload.
_LARGEST_CPU_BATCH = 2


@dataclass
class _Route:
    """The pieces of one product, by how they are reached. A streamed piece has no address yet."""

    resident: list[WeightRows] = field(default_factory=list)
    streamed: list[tuple[str, WeightRows]] = field(default_factory=list)
    on_cpu: list[WeightRows] = field(default_factory=list)


@dataclass(frozen=True)
class Stores:
    """Where a plan's pieces were put."""

    files: ModelFiles
    addresses: Mapping[Piece, int]  # of all but the pieces on the drive
    pipeline: Pipeline | None
    timeline: Timeline


class Weights:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        stores: Stores,
        ops: Backend[Any, Any, Any, Any],
        workload: Workload,
        threads: int,
    ) -> None:
        self.model = model
        self.sublayers = plan.sublayers
        self._stores = stores
        self._ops = ops
        self._exact = workload.exact
        self._threads = threads
        self._resident_tier = plan.resident_tier
        self._all_resident = all(piece.tier == plan.resident_tier for piece in plan.pieces)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in plan.pieces:
            self._pieces[piece.tensor.name].append(piece)
        self._routes: dict[tuple[str, bool], _Route] = {}
        self._passes: dict[tuple[tuple[Sublayer, ...], bool], tuple[list[Piece], bool]] = {}
        self._cpu_helps = False
        self._running: list[Piece] | None = None

    @contextmanager
    def one_pass(self, sublayers: tuple[Sublayer, ...], tokens: int) -> Iterator[bool]:
        """Line up the weights of `sublayers` and the head. Yields whether all of them are resident."""
        self._cpu_helps = tokens <= _LARGEST_CPU_BATCH
        schedule, resident = ([], True) if self._all_resident else self._schedule(sublayers)
        running, self._running = self._running, None  # a pass that breaks off leaves the pipeline out of step
        if schedule and schedule != running:
            assert self._stores.pipeline
            self._stores.pipeline.restart(schedule)
        self._stores.timeline.resume_compute("resident weights")
        yield resident
        self._stores.timeline.pause_compute()
        if not self._all_resident:
            self._stores.files.check_unchanged()
        self._running = schedule or running

    def multiply(self, operand: Any, tensors: Sequence[Tensor], out: Any, *, add: bool) -> None:
        """Multiply by tensors that lie side by side in the product `out`."""
        route = self._route(tensors)
        if not route.on_cpu:
            self._multiply_here(operand, route, out, add)
            return
        assert isinstance(self._ops, DeviceBackend)
        x = self._ops.download_operand(operand)
        self._multiply_here(operand, route, out, add)
        product = np.empty((len(x), sum(tensor.rows for tensor in tensors)), np.float32)
        kernels.multiply(x, route.on_cpu, product, self._threads, self._exact)
        for first, end in _column_ranges(route.on_cpu):
            self._ops.upload_columns(np.ascontiguousarray(product[:, first:end]), out, first, add)

    def _multiply_here(self, operand: Any, route: _Route, out: Any, add: bool) -> None:
        if route.resident:
            self._ops.multiply(operand, route.resident, out, add)
        pipeline, timeline = self._stores.pipeline, self._stores.timeline
        for name, rows in route.streamed:
            assert pipeline
            timeline.pause_compute()
            address = pipeline.acquire()
            timeline.resume_compute(name)
            self._ops.multiply(
                operand,
                [WeightRows(address, rows.format, rows.rows, rows.columns, rows.first_output)],
                out,
                add,
            )
            pipeline.release()

    def _streams(self, piece: Piece) -> bool:
        return piece.tier != self._resident_tier and not (piece.tier == "cpu" and self._cpu_helps)

    def _schedule(self, sublayers: tuple[Sublayer, ...]) -> tuple[list[Piece], bool]:
        key = (sublayers, self._cpu_helps)
        if key not in self._passes:
            pieces = [
                piece for tensor in self.model.reading_order(sublayers) for piece in self._pieces[tensor.name]
            ]
            resident = all(piece.tier == self._resident_tier for piece in pieces)
            self._passes[key] = (list(filter(self._streams, pieces)), resident)
        return self._passes[key]

    def _route(self, tensors: Sequence[Tensor]) -> _Route:
        key = (tensors[0].name, self._cpu_helps)
        if key not in self._routes:
            route, first_output = _Route(), 0
            for tensor in tensors:
                for piece in self._pieces[tensor.name]:
                    rows = WeightRows(
                        0, tensor.format, piece.rows, tensor.columns, first_output + piece.first_row
                    )
                    if self._streams(piece):
                        route.streamed.append((tensor.name, rows))
                    else:
                        in_place = route.on_cpu if piece.tier == "cpu" else route.resident
                        in_place.append(replace(rows, address=self._stores.addresses[piece]))
                first_output += tensor.rows
            self._routes[key] = route
        return self._routes[key]


def _column_ranges(weights: Sequence[WeightRows]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for rows in weights:
        first = ranges.pop()[0] if ranges and ranges[-1][1] == rows.first_output else rows.first_output
        ranges.append((first, rows.first_output + rows.rows))
    return ranges
