"""A pool of CUDA events, and the conversion of their times to the host's clock."""

import time
from collections import deque
from typing import NamedTuple

from cupy.cuda import runtime

_ANCHOR_LIFE_S = 5.0  # CUDA gives intervals as float32, and the two clocks drift


class _Anchor(NamedTuple):
    """An event whose time on the host's clock is known."""

    event: "CudaEvent"
    time_s: float


class CudaEvent:
    """The CUDA event returns to the pool, `spares`, when this object is dropped."""

    __slots__ = ("_anchor", "_spares", "event")

    def __init__(self, event: int, spares: deque[int], anchor: _Anchor | None) -> None:
        self.event = event
        self._spares = spares
        self._anchor = anchor

    def wait(self) -> None:
        runtime.eventSynchronize(self.event)

    def passed_s(self) -> float:
        assert self._anchor, "the event is not timed"
        self.wait()
        elapsed_ms: float = runtime.eventElapsedTime(self._anchor.event.event, self.event)
        return self._anchor.time_s + elapsed_ms / 1e3

    def __del__(self) -> None:
        self._spares.append(self.event)


class EventPool:
    def __init__(self) -> None:
        self._events: list[int] = []
        self._spares: dict[int, deque[int]] = {}  # by their flags
        self._idle_stream: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._anchor: _Anchor | None = None

    def record(self, stream: int, timed: bool) -> CudaEvent:
        # A waiting thread must sleep, not spin: the CPU's share of a matmul may be using every core.
        if timed:
            return self._record(stream, runtime.eventBlockingSync, self._fresh_anchor())
        return self._record(stream, runtime.eventBlockingSync | runtime.eventDisableTiming, None)

    def close(self) -> None:
        while self._events:
            runtime.eventDestroy(self._events.pop())
        runtime.streamDestroy(self._idle_stream)

    def _record(self, stream: int, flags: int, anchor: _Anchor | None) -> CudaEvent:
        spares = self._spares.get(flags) or self._spares.setdefault(flags, deque())
        try:
            event = spares.pop()
        except IndexError:
            event = runtime.eventCreateWithFlags(flags)
            self._events.append(event)
        runtime.eventRecord(event, stream)
        return CudaEvent(event, spares, anchor)

    def _fresh_anchor(self) -> _Anchor:
        if self._anchor is None or time.perf_counter() - self._anchor.time_s > _ANCHOR_LIFE_S:
            # Another thread may hold the GIL at the wrong moment, so take the quickest of three.
            self._anchor = min((self._try_anchor() for _ in range(3)), key=lambda trial: trial[0])[1]
        return self._anchor

    def _try_anchor(self) -> tuple[float, _Anchor]:
        before_s = time.perf_counter()
        event = self._record(self._idle_stream, runtime.eventDefault, None)
        event.wait()
        after_s = time.perf_counter()
        return after_s - before_s, _Anchor(event, (before_s + after_s) / 2)
