"""The CPU's share of a matmul beside a GPU: it multiplies by weights in RAM, which saves their upload.

The CPU's threads work in the background and hand their result to the GPU themselves. Meanwhile Python queues
the GPU's share and all that follows, up to the next matmul that the CPU has a share in.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ntbench.engine.backends.base import WeightRows
from ntbench.engine.backends.cpu.background import BackgroundMatmuls, PreparedMatmul
from ntbench.engine.backends.device import DeviceBackend

# A larger batch is bound by arithmetic, which the GPU does faster even after an upload.
LARGEST_CPU_BATCH = 2


class CpuShare:
    """Some rows of one matmul."""

    def __init__(self, weights: Sequence[WeightRows]) -> None:
        self.matmul = PreparedMatmul(weights)
        self.ranges: list[range] = []  # of its output columns
        for rows in weights:
            follows = self.ranges and self.ranges[-1].stop == rows.first_output
            first = self.ranges.pop().start if follows else rows.first_output
            self.ranges.append(range(first, rows.first_output + rows.rows))


class CpuOffload:
    def __init__(self, threads: int, exact: bool) -> None:
        self._matmuls = BackgroundMatmuls(threads, exact)
        self.finish = self._matmuls.finish

    @property
    def busy_s(self) -> float:
        """A running total, up to the last `finish`."""
        return self._matmuls.busy_s

    def matmul(
        self,
        backend: DeviceBackend[Any, Any, Any, Any],
        operand: Any,
        share: CpuShare,
        out: Any,
        add: bool,
        queue_the_rest: Callable[[], None],
    ) -> None:
        # Meanwhile this thread helps with the last share, which the GPU is waiting for.
        x = backend.download_operand(operand, self.finish)
        inbox = backend.open_inbox(len(x), share.matmul.width)
        self._matmuls.start(share.matmul, x, inbox.values, inbox.filled)
        queue_the_rest()
        backend.receive(inbox, share.ranges, out, add)
