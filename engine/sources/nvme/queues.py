"""A submission queue with its completion queue. One thread at a time may use a pair."""

from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.sources.nvme.spec import (
    ADMIN_ENTRY,
    COMPLETION_ENTRY_BYTES,
    CQE_PHASE,
    READ_ENTRY,
    Register,
)
from ntbench.engine.sources.nvme.vfio import Container, VfioDevice


class QueuePair:
    """The caller keeps fewer than `entries` commands in flight, so that neither queue can overflow."""

    def __init__(self, container: Container, device: VfioDevice, qid: int, entries: int, dstrd: int) -> None:
        self.entries = entries
        self._entry = READ_ENTRY if qid else ADMIN_ENTRY
        submissions = HostBuffer(entries * self._entry.size)
        submissions.touch()  # or the kernel may pin its shared page of zeros for a read-only mapping
        completions = HostBuffer(entries * COMPLETION_ENTRY_BYTES)
        self.sq_iova = container.map(submissions, writable=False)
        self.cq_iova = container.map(completions)
        self._submissions = submissions.bytes.data
        self._completions = completions.bytes
        self._dword3s = completions.bytes.data.cast("I")[3::4]
        self._bar0 = device.bar0
        self._tail_doorbell = Register.SQ0TDBL + (2 * qid << dstrd)
        self._head_doorbell = Register.SQ0TDBL + (2 * qid + 1 << dstrd)
        self.rewind()

    def rewind(self) -> None:
        """Start over, as the controller does after a reset."""
        self._completions[:] = 0
        self._tail = 0
        self._head = 0
        self._phase = CQE_PHASE

    def submit(self, commands: list[tuple[int, ...]]) -> None:
        """Queue a batch, each with the fields of this queue's entry, and ring the doorbell once."""
        pack_into, entry_bytes, tail = self._entry.pack_into, self._entry.size, self._tail
        for command in commands:
            pack_into(self._submissions, tail * entry_bytes, *command)
            tail = (tail + 1) % self.entries
        # x86 makes the stores above visible before this one, so no barrier is needed.
        self._bar0[self._tail_doorbell] = self._tail = tail

    def reap(self) -> list[int]:
        """Dword 3, with the command's identifier and status, of each new completion."""
        completed = []
        dword3s, head, phase = self._dword3s, self._head, self._phase
        while (dword3 := dword3s[head]) & CQE_PHASE == phase:
            completed.append(dword3)
            head += 1
            if head == self.entries:
                head, phase = 0, phase ^ CQE_PHASE
        if completed:
            self._bar0[self._head_doorbell] = self._head = head
            self._phase = phase
        return completed
