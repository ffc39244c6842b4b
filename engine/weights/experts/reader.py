"""Reads experts from the drive: those that a pass waits for, and in the background the rest that fit."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ntbench.common.errors import NtbenchError
from ntbench.common.progress import Progress
from ntbench.engine.sources.base import Read, Source
from ntbench.engine.sources.direct import DirectReader
from ntbench.engine.weights.experts.cache import FILLER_SLOTS, NONE
from ntbench.engine.weights.experts.pool import Pool, abandon
from ntbench.engine.weights.timeline import Timeline

_PROGRESS_INTERVAL_S = 0.1


class _Fetch(NamedTuple):
    pool: Pool
    key: int
    slot: int
    reads: list[Read]
    started_s: float = 0.0


class ExpertReader:
    """The reads that a pass waits for. They finish in the order in which they were started."""

    def __init__(self, source: Source, timeline: Timeline) -> None:
        self.idle = threading.Event()
        self.idle.set()
        self._start_read = source.start_awaited if isinstance(source, DirectReader) else source.start
        self._timeline = timeline
        self._fetches: deque[_Fetch] = deque()

    def start(self, pool: Pool, keys_and_slots: Iterable[tuple[int, int]]) -> None:
        self.idle.clear()
        for key, slot in keys_and_slots:
            self._fetches.append(fetch := _Fetch(pool, key, slot, [], time.perf_counter()))
            pool.start_reads(self._start_read, key, slot, fetch.reads)

    def finish(self, count: int) -> None:
        """Wait for the oldest `count` experts."""
        for _ in range(count):
            pool, key, slot, reads, started_s = self._fetches[0]
            pool.cache.offsets[key] = pool.finish_reads(slot, reads)
            self._fetches.popleft()
            if self._timeline.recording:
                self._record(started_s, max(read.finished_s for read in reads))
        if not self._fetches:
            self.idle.set()

    def abandon(self) -> None:
        while self._fetches:
            abandon(self._fetches[0].reads)
            self._fetches.popleft()
        self.idle.set()

    def _record(self, started_s: float, finished_s: float) -> None:
        self._timeline.add("read", "experts", lambda: started_s, lambda: finished_s)


class Filler:
    """Fills the empty RAM slots on a thread of its own, and pauses while a pass waits for the drive."""

    def __init__(self, pools: Sequence[Pool], source: Source, drive_is_idle: threading.Event) -> None:
        self._pools = [pool for pool in pools if pool.cache.is_roomy]
        self._source = source
        self._drive_is_idle = drive_is_idle
        self._done_bytes = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="fill", daemon=True)
        self._thread.start()

    def wait(self, progress: Progress) -> None:
        total_bytes = sum(pool.plan.ram_slots * pool.slot_bytes for pool in self._pools)
        while self._thread.is_alive():
            progress("Filling the expert cache", min(self._done_bytes, total_bytes), total_bytes)
            self._thread.join(_PROGRESS_INTERVAL_S)

    def close(self) -> None:
        self._stopping = True
        self._thread.join()

    def _claims(self) -> Iterator[_Fetch]:
        """Layer by layer, in the file's order. Where not all fit, each layer gets an equal part."""
        for pool in self._pools:
            plan = pool.plan
            for first_key in pool.first_keys.values():
                for key in range(first_key, first_key + -(-plan.ram_slots // len(plan.layers))):
                    while not (self._stopping or self._drive_is_idle.wait(_PROGRESS_INTERVAL_S)):
                        pass
                    if self._stopping:
                        return
                    if (slot := pool.cache.claim_empty(key)) != NONE:
                        yield _Fetch(pool, key, slot, [])

    def _run(self) -> None:
        fetches: deque[_Fetch] = deque()
        for fetch in self._claims():
            fetches.append(fetch)
            fetch.pool.start_reads(self._source.start, fetch.key, fetch.slot, fetch.reads)
            if len(fetches) == FILLER_SLOTS:
                self._publish(fetches.popleft())
        for fetch in fetches:
            self._publish(fetch)

    def _publish(self, fetch: _Fetch) -> None:
        offsets = None
        # After an error the filling ends. A pass that needs the expert reads it again, and reports that.
        with suppress(NtbenchError):
            offsets = fetch.pool.finish_reads(fetch.slot, fetch.reads)
        if offsets is None:
            self._stopping = True
            abandon(fetch.reads)
        fetch.pool.cache.publish(fetch.slot, fetch.key, offsets)
        self._done_bytes += fetch.pool.slot_bytes
