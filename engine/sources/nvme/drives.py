"""Opens the drives that `ntbench bind` handed to VFIO, all in one container."""

import platform
from collections.abc import Collection, Sequence
from contextlib import ExitStack

from ntbench.common.errors import UnavailableError
from ntbench.engine.sources.nvme.controller import Controller
from ntbench.engine.sources.nvme.prp import DmaTarget
from ntbench.engine.sources.nvme.reads import BlockRange, ReadQueue, Transfer
from ntbench.engine.sources.nvme.spec import IdentifyNamespace
from ntbench.engine.sources.nvme.vfio import Container
from ntbench.engine.staging.search import Survey
from ntbench.engine.staging.volume import read_volume

_LBADS = range(9, 13)  # blocks of 512 to 4096 bytes


class NamespaceReader:
    """A `BlockReader` for one namespace, through our own driver."""

    def __init__(
        self, controller: Controller, reads: ReadQueue, nsid: int, identity: IdentifyNamespace
    ) -> None:
        self.name = controller.address
        if identity.ms or identity.lbads not in _LBADS:
            raise UnavailableError(
                f"Namespace {nsid} of the drive {self.name} has blocks of {2**identity.lbads} bytes "
                f"with {identity.ms} bytes of metadata.",
                "The nvme source needs 512 or 4096-byte blocks with no metadata: unbind the drive and use "
                "--source staged.",
            )
        self.model_name = controller.identity.mn
        self.block_bytes = 1 << identity.lbads
        self.size_bytes = identity.nsze << identity.lbads
        self.controller = controller
        self.reads = reads
        self._nsid = nsid
        self._lbads = identity.lbads

    def add(
        self, transfer: Transfer, offset: int, size_bytes: int, target: DmaTarget, target_offset: int
    ) -> None:
        span = BlockRange(transfer, self._nsid, self._lbads, offset, size_bytes, target, target_offset)
        self.reads.add(span)

    def read(self, offset: int, size_bytes: int) -> memoryview:
        return self.reads.read_blocking(self._nsid, self._lbads, offset, size_bytes)


class BoundDrives:
    """Starts the controllers at `addresses`, which resets them, and surveys what is staged on them."""

    container: Container

    def __init__(self, addresses: Sequence[str]) -> None:
        self.survey: Survey[NamespaceReader] = Survey()
        self._controllers: dict[str, Controller] = {}
        self._attached: list[str] = []
        with ExitStack() as self._stack:
            if addresses:
                self._open(addresses)
            self._stack = self._stack.pop_all()

    def keep_only(self, addresses: Collection[str]) -> None:
        """Release the other drives, so that other processes can use them."""
        for address in [address for address in self._attached if address not in addresses]:
            self._attached.remove(address)
            if controller := self._controllers.pop(address, None):
                controller.stop()
            self.container.detach(address)

    def close(self) -> None:
        self._stack.close()

    def _open(self, addresses: Sequence[str]) -> None:
        if platform.machine() != "x86_64":
            raise UnavailableError(
                "The nvme source relies on the memory ordering of x86-64.", "Use --source staged or direct."
            )
        self.container = Container()
        self._stack.callback(self.container.close)
        self._stack.callback(self.keep_only, ())
        for address in addresses:
            with self.survey.noting_problems():
                self.container.attach(address)
                self._attached.append(address)
        for address in self._attached:
            with self.survey.noting_problems():
                self._start(address)

    def _start(self, address: str) -> None:
        device = self.container.open_device(address)
        controller = self._controllers[address] = Controller(self.container, device)
        controller.start()
        reads = ReadQueue(controller, self.container)
        for nsid, identity in controller.namespaces().items():
            with self.survey.noting_problems():
                if volume := read_volume(NamespaceReader(controller, reads, nsid, identity)):
                    self.survey.volumes.append(volume)
