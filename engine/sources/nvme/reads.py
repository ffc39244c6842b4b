"""The NVM command set's Read: splits transfers into commands, and keeps a controller's queue full."""

import threading
import time
from collections import deque
from typing import NamedTuple

from ntbench.common.errors import NtbenchError
from ntbench.common.sizes import KIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.sources.base import Read
from ntbench.engine.sources.nvme.controller import Controller
from ntbench.engine.sources.nvme.prp import DmaTarget
from ntbench.engine.sources.nvme.spec import CQE_CID, CQE_STATUS_SHIFT, OPCODE_READ, status_text
from ntbench.engine.sources.nvme.vfio import Container

HEALTH_INTERVAL_S = 0.25

_BOUNCE_BYTES = 512 * KIB
_SHORTEST_PAUSE_S = 50e-6
_LONGEST_PAUSE_S = 2e-3
# Four times a Gen5 drive's rate: no drive gets through more than a quarter of its queue in one pause.
_PAUSE_BYTES_PER_S = 64e9


class Transfer(Read):
    """A read that counts down as its bytes arrive, from one drive or from several."""

    def __init__(self, size_bytes: int, data_offset: int = 0) -> None:
        super().__init__(data_offset)
        self.missing_bytes = size_bytes


class BlockRange(NamedTuple):
    """Whole blocks of one namespace, and the page of a buffer that they are read into."""

    transfer: Transfer
    nsid: int
    lbads: int
    offset: int
    size_bytes: int
    target: DmaTarget
    target_offset: int


class ReadQueue:
    """One thread at a time may add and poll. After an error, every `poll` raises that error again."""

    def __init__(self, controller: Controller, container: Container) -> None:
        self.completed_bytes = 0
        self._controller = controller
        self._queue = controller.io_queue
        self._limit_bytes = controller.transfer_limit_bytes
        self._backlog: deque[BlockRange] = deque()
        self._sent_bytes = 0  # of the first range in the backlog
        self._free_cids = list(range(self._queue.entries - 1))
        self._in_flight: dict[int, tuple[Transfer, int, int]] = {}  # by CID, with its offset and size
        self._in_flight_bytes = 0
        self._answered_s = self._checked_s = time.monotonic()
        self._error: NtbenchError | None = None
        self._bounce = HostBuffer(_BOUNCE_BYTES)
        self._bounce_target = DmaTarget(container, self._bounce)
        self._bounce_lock = threading.Lock()

    def read_blocking(self, nsid: int, lbads: int, offset: int, size_bytes: int) -> memoryview:
        """Read through a bounce buffer, for manifests and verification. Several threads may call this."""
        content = bytearray()
        for start in range(offset, offset + size_bytes, _BOUNCE_BYTES):
            step_bytes = min(_BOUNCE_BYTES, offset + size_bytes - start)
            transfer = Transfer(step_bytes)
            with self._bounce_lock:
                self.add(BlockRange(transfer, nsid, lbads, start, step_bytes, self._bounce_target, 0))
                while (pause_s := self.poll()) and transfer.missing_bytes:
                    time.sleep(pause_s)
                content += self._bounce.bytes.data[:step_bytes]
        return memoryview(content)

    def add(self, span: BlockRange) -> None:
        self._backlog.append(span)

    def poll(self) -> float:
        """Reap completions and submit what fits. Return the seconds that may pass until the next call."""
        if self._error:
            raise self._error
        try:
            return self._poll()
        except NtbenchError as error:
            self._error = error
            raise

    def _poll(self) -> float:
        # The clock is read before and after reaping, so that time spent suspended is not a drive timeout.
        now_s = time.monotonic()
        answered = not self._in_flight or self._complete()
        if self._backlog and self._free_cids:
            self._submit()
        if answered:
            self._answered_s = time.monotonic()
        if now_s - self._checked_s >= HEALTH_INTERVAL_S:
            self._checked_s = now_s
            self._controller.check_health()
        if not self._in_flight:
            return HEALTH_INTERVAL_S
        quiet_s, timeout_s = now_s - self._answered_s, self._controller.command_timeout_s
        if quiet_s > timeout_s:
            raise self._controller.failure(f"has stopped answering: no read completed in {timeout_s:g} s")
        pause_s = max(self._in_flight_bytes / _PAUSE_BYTES_PER_S, quiet_s / 4, _SHORTEST_PAUSE_S)
        return min(pause_s, _LONGEST_PAUSE_S)

    def _submit(self) -> None:
        commands: list[tuple[int, ...]] = []
        free_cids, in_flight, limit_bytes = self._free_cids, self._in_flight, self._limit_bytes
        while self._backlog and free_cids:
            transfer, nsid, lbads, start, total_bytes, target, target_offset = self._backlog[0]
            sent_bytes = self._sent_bytes
            while sent_bytes < total_bytes and free_cids:
                cid, offset = free_cids.pop(), start + sent_bytes
                size_bytes = min(limit_bytes, total_bytes - sent_bytes)
                prp1, prp2 = target.pointers(target_offset + sent_bytes, size_bytes)
                commands.append(
                    (OPCODE_READ, cid, nsid, prp1, prp2, offset >> lbads, (size_bytes >> lbads) - 1)
                )
                in_flight[cid] = (transfer, offset, size_bytes)
                sent_bytes += size_bytes
            self._in_flight_bytes += sent_bytes - self._sent_bytes
            if sent_bytes == total_bytes:
                self._backlog.popleft()
                sent_bytes = 0
            self._sent_bytes = sent_bytes
        self._queue.submit(commands)

    def _complete(self) -> bool:
        completed = self._queue.reap()
        for dword3 in completed:
            cid = dword3 & CQE_CID
            if cid not in self._in_flight:
                raise self._controller.failure("completed a command that it was not given")
            transfer, offset, size_bytes = self._in_flight.pop(cid)
            if status := dword3 >> CQE_STATUS_SHIFT:
                address = self._controller.address
                raise NtbenchError(
                    f"The drive {address} could not read byte {offset}: {status_text(status)}.",
                    "Check it with `ntbench stage --verify`. If that fails too, stage the model again.",
                )
            self._free_cids.append(cid)
            self._in_flight_bytes -= size_bytes
            self.completed_bytes += size_bytes
            transfer.missing_bytes -= size_bytes
            if not transfer.missing_bytes:
                transfer.finish()
        return bool(completed)
