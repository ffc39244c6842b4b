"""Records when the drive, PCIe and the processor were busy."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ntbench.engine.backends.device import Device, StreamName

Activity = Literal["read", "upload", "compute"]
Stamp = Callable[[], float]
"""A moment whose `time.perf_counter` may be known only later."""


@dataclass(frozen=True)
class Span:
    activity: Activity
    name: str
    start_s: float  # from the start of the recording
    end_s: float


class Timeline:
    """Costs nothing but a test of `recording` until `record` is entered."""

    def __init__(self, device: Device | None) -> None:
        self.recording = False
        self._device = device
        self._entries: list[tuple[Activity, str, Stamp, Stamp]] = []
        self._computing: tuple[str, Stamp] | None = None

    @contextmanager
    def record(self) -> Iterator[list[Span]]:
        """Yield a list that is filled when the block ends."""
        spans: list[Span] = []
        self._entries, self._computing, self.recording = [], None, True
        began_s = time.perf_counter()
        try:
            yield spans
        finally:
            self.recording = False
        ended_s = time.perf_counter()
        # Pieces are served one after another, so time spent in a queue is not shown as work.
        free_from_s: dict[Activity, float] = {}
        for activity, name, start, end in list(self._entries):
            start_s, end_s = max(start(), free_from_s.get(activity, began_s)), min(end(), ended_s)
            if start_s < end_s:
                spans.append(Span(activity, name, start_s - began_s, end_s - began_s))
                free_from_s[activity] = end_s

    def stamp(self, stream: StreamName) -> Stamp:
        if self._device:
            return self._device.record_event(stream, timed=True).passed_s
        now_s = time.perf_counter()
        return lambda: now_s

    def add(self, activity: Activity, name: str, start: Stamp, end: Stamp) -> None:
        self._entries.append((activity, name, start, end))

    def resume_compute(self, name: str) -> None:
        if self.recording:
            self._computing = (name, self.stamp("compute"))

    def pause_compute(self) -> None:
        if self.recording and self._computing:
            self.add("compute", *self._computing, self.stamp("compute"))
        self._computing = None
