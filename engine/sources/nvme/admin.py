"""The admin queue. Its commands are told apart by their identifiers, so several can be in flight."""

from itertools import count
from typing import NamedTuple

from ntbench.engine.sources.nvme import spec
from ntbench.engine.sources.nvme.queues import QueuePair


class AdminCommand(NamedTuple):
    opcode: spec.AdminOpcode
    nsid: int = 0
    prp1: int = 0
    cdw10: int = 0
    cdw11: int = 0
    cdw12: int = 0
    cdw13: int = 0
    cdw14: int = 0
    cdw15: int = 0

    @property
    def name(self) -> str:
        return self.opcode.name.replace("_", " ").title()


class AdminQueue:
    def __init__(self, pair: QueuePair) -> None:
        self.pair = pair
        self._sent = count()
        self._statuses: dict[int, int | None] = {}

    def submit(self, command: AdminCommand) -> int:
        """Return the command's identifier."""
        cid = next(self._sent) % spec.CQE_CID
        self._statuses[cid] = None
        self.pair.submit([(command.opcode, cid, *command[1:])])
        return cid

    def status(self, cid: int) -> int | None:
        """None until the command completes. The status is given once."""
        for dword3 in self.pair.reap():
            if dword3 & spec.CQE_CID in self._statuses:
                self._statuses[dword3 & spec.CQE_CID] = dword3 >> spec.CQE_STATUS_SHIFT
        return None if self._statuses[cid] is None else self._statuses.pop(cid)

    def rewind(self) -> None:
        """A reset has dropped the commands in flight."""
        self.pair.rewind()
        self._statuses = dict.fromkeys(self._statuses, spec.STATUS_ABORTED)
