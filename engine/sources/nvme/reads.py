"""The NVM command set's Read: splits transfers into commands, keeps the queue full, and retries."""

import threading
import time
from collections import deque
from typing import NamedTuple

from ntbench.common.errors import NtbenchError
from ntbench.common.sizes import KIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.sources.base import Read
from ntbench.engine.sources.nvme.controller import MOST_RETRIES, Controller
from ntbench.engine.sources.nvme.prp import DmaTarget
from ntbench.engine.sources.nvme.spec import CQE_CID, CQE_STATUS_SHIFT, OPCODE_READ, STATUS_DNR, status_text
from ntbench.engine.sources.nvme.vfio import Container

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


# A command's transfer, its entry, its offset and size, the health check that it followed, and its retries.
# It is a plain tuple because one is made for every command.
_Command = tuple[Transfer, tuple[int, ...], int, int, int, int]


class ReadQueue:
    """One thread at a time may add and poll. After an error, every `poll` raises that error again."""

    def __init__(self, controller: Controller, container: Container) -> None:
        self.completed_bytes = 0
        self.retries = 0
        self.resets = 0
        self._controller = controller
        self._queue = controller.io_queue
        self._limit_bytes = controller.transfer_limit_bytes
        self._backlog: deque[BlockRange] = deque()
        self._sent_bytes = 0  # of the first range in the backlog
        self._free_cids = list(range(self._queue.entries - 1))
        self._in_flight: dict[int, _Command] = {}  # by CID, oldest first
        self._to_retry: list[_Command] = []  # at the next health check; they keep their CIDs
        self._checks = 0  # the clock for timeouts. It stands still while the process is suspended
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
        now_s, interval_s = time.monotonic(), self._controller.interval_s
        if not self._in_flight or self._complete():
            self._answered_s = now_s
        if now_s - self._checked_s >= interval_s:
            self._check()
            self._checked_s = time.monotonic()
        if self._backlog and self._free_cids:
            self._submit()
        if not self._in_flight:
            return interval_s
        quiet_s = now_s - self._answered_s
        pause_s = max(self._in_flight_bytes / _PAUSE_BYTES_PER_S, quiet_s / 4, _SHORTEST_PAUSE_S)
        return min(pause_s, _LONGEST_PAUSE_S)

    def _check(self) -> None:
        self._checks += 1
        if fault := self._controller.check_health() or self._overdue():
            self._reset(fault)
        if self._to_retry:
            self._retry(self._to_retry)
            self._to_retry = []

    def _overdue(self) -> str | None:
        if oldest := next(iter(self._in_flight.values()), None):
            *_, check, _ = oldest
            timeout_s = self._controller.io_timeout_s
            if (self._checks - check - 1) * self._controller.interval_s >= timeout_s:
                return f"has stopped answering: a read did not complete in {timeout_s:g} s"
        return None

    def _reset(self, fault: str) -> None:
        """A command that never completes may still write to its buffer, until the controller is reset."""
        if any(retries == MOST_RETRIES for *_, retries in self._in_flight.values()):
            raise self._controller.failure(f"{fault}, and {MOST_RETRIES} retries did not help")
        try:
            self._controller.reset()
        except NtbenchError as error:
            cause = f"The drive {self._controller.address} {fault}, and resetting it failed. {error.cause}"
            raise NtbenchError(cause, error.fix) from error
        self.resets += 1
        self._to_retry += self._in_flight.values()
        self._in_flight.clear()

    def _retry(self, commands: list[_Command]) -> None:
        for transfer, entry, offset, size_bytes, _, retries in commands:
            self._in_flight[entry[1]] = (transfer, entry, offset, size_bytes, self._checks, retries + 1)
        self._queue.submit([entry for _, entry, *_ in commands])
        self.retries += len(commands)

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
                entry = (OPCODE_READ, cid, nsid, prp1, prp2, offset >> lbads, (size_bytes >> lbads) - 1)
                commands.append(entry)
                in_flight[cid] = (transfer, entry, offset, size_bytes, self._checks, 0)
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
            transfer, _, offset, size_bytes, _, retries = command = self._in_flight.pop(cid)
            if status := dword3 >> CQE_STATUS_SHIFT:
                if retries < MOST_RETRIES and not status & STATUS_DNR:
                    self._to_retry.append(command)
                    continue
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
