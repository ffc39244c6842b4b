"""Brings a controller up and down, and issues its admin commands."""

import time
from collections.abc import Callable
from contextlib import suppress

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.sources.nvme import spec
from ntbench.engine.sources.nvme.prp import LONGEST_TRANSFER_BYTES
from ntbench.engine.sources.nvme.queues import QueuePair
from ntbench.engine.sources.nvme.spec import AdminOpcode, Register
from ntbench.engine.sources.nvme.vfio import Container, VfioDevice

# The Command register in PCI configuration space, in the names of <linux/pci_regs.h>
PCI_COMMAND = 0x04
PCI_COMMAND_MEMORY = 1 << 1
PCI_COMMAND_MASTER = 1 << 2
PCI_COMMAND_INTX_DISABLE = 1 << 10

_ADMIN_ENTRIES = 32
_IO_ENTRIES = 1024
_IO_QID = 1
_LONGEST_SHUTDOWN_S = 60.0
_MOST_NAMESPACES = 1024
_POLL_S = 0.001


class Controller:
    """Call `start`, and then `stop` whether or not that succeeded."""

    command_timeout_s = 10.0
    identity: spec.IdentifyController
    io_queue: QueuePair

    def __init__(self, container: Container, device: VfioDevice) -> None:
        self.address = device.address
        self._container = container
        self._device = device
        self._bar0 = device.bar0
        self._running = False

    def start(self) -> None:
        self._csts()
        self._cap = spec.Capabilities.parse(self._bar0[Register.CAP] | self._bar0[Register.CAP + 1] << 32)
        if self._cap.mpsmin or not self._cap.css_nvm:
            raise UnavailableError(
                f"The drive {self.address} lacks 4 KiB memory pages or the NVM command set.",
                "Use --source staged or direct.",
            )
        self._reset()
        self._identify_page = HostBuffer(PAGE_BYTES)
        self._identify_iova = self._container.map(self._identify_page)
        self.identity = spec.IdentifyController.parse(self._identify(spec.CNS_CONTROLLER))
        self._create_io_queue()
        self._running = True

    def stop(self) -> None:
        """Shut down cleanly if the controller still answers. It can do no DMA afterwards."""
        try:
            if self._running:
                self._running = False
                with suppress(NtbenchError):
                    self._shut_down()
        finally:
            with suppress(OSError):  # the device is gone
                self._set_bus_master(enabled=False)

    @property
    def transfer_limit_bytes(self) -> int:
        mdts = self.identity.mdts
        return min(PAGE_BYTES << mdts, LONGEST_TRANSFER_BYTES) if mdts else LONGEST_TRANSFER_BYTES

    def namespaces(self) -> dict[int, spec.IdentifyNamespace]:
        if self._bar0[Register.VS] >= spec.VS_1_1:
            nsids = list(filter(None, memoryview(self._identify(spec.CNS_ACTIVE_NAMESPACES)).cast("I")))
        else:
            nsids = list(range(1, min(self.identity.nn, _MOST_NAMESPACES) + 1))
        found = {
            nsid: spec.IdentifyNamespace.parse(self._identify(spec.CNS_NAMESPACE, nsid)) for nsid in nsids
        }
        return {nsid: namespace for nsid, namespace in found.items() if namespace.nsze}

    def check_health(self) -> None:
        if self._device.release_requested():
            raise NtbenchError(
                f"The drive {self.address} is being removed or unbound.", "Bind it again, then run again."
            )
        csts = self._csts()
        if csts & spec.CSTS_CFS:
            raise self.failure("reports a fatal error")
        if not csts & spec.CSTS_RDY:
            raise self.failure("is no longer ready: it has been reset or removed")

    def failure(self, what: str) -> NtbenchError:
        """The error for a controller that can no longer be relied on to answer."""
        self._running = False
        return NtbenchError(
            f"The drive {self.address} {what}.",
            "Run again, which resets it. If this repeats, check its seating and cooling, and `sudo dmesg`.",
        )

    def _set_bus_master(self, *, enabled: bool) -> None:
        """Allow or forbid all DMA by the device. Its registers stay reachable and INTx stays off."""
        command = int.from_bytes(self._device.read_config(PCI_COMMAND, 2), "little")
        command |= PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE
        command = command | PCI_COMMAND_MASTER if enabled else command & ~PCI_COMMAND_MASTER
        self._device.write_config(PCI_COMMAND, command.to_bytes(2, "little"))

    def _csts(self) -> int:
        csts = self._bar0[Register.CSTS]
        if csts == spec.ALL_ONES:
            raise self.failure("has been removed, or has lost its link")
        return csts

    def _wait_until(self, done: Callable[[], object], timeout_s: float, action: str) -> None:
        deadline_s = time.monotonic() + timeout_s
        while True:
            late = time.monotonic() > deadline_s
            if done():
                return
            if late:
                raise self.failure(f"did not {action} within {timeout_s:g} s")
            time.sleep(_POLL_S)

    def _reset(self) -> None:
        bar0, timeout_s = self._bar0, (self._cap.to + 1) / 2
        bar0[Register.CC] = 0
        self._wait_until(lambda: not self._csts() & spec.CSTS_RDY, timeout_s, "reset")
        self._admin = QueuePair(self._container, self._device, 0, _ADMIN_ENTRIES, self._cap.dstrd)
        bar0[Register.AQA] = _ADMIN_ENTRIES - 1 << 16 | _ADMIN_ENTRIES - 1
        for register, iova in ((Register.ASQ, self._admin.sq_iova), (Register.ACQ, self._admin.cq_iova)):
            bar0[register + 1], bar0[register] = divmod(iova, 2**32)
        self._set_bus_master(enabled=True)
        # Some controllers want their configuration before the write that enables them.
        bar0[Register.CC] = spec.CC_IOSQES | spec.CC_IOCQES
        bar0[Register.CC] = spec.CC_IOSQES | spec.CC_IOCQES | spec.CC_EN
        self._wait_until(lambda: self._csts() & (spec.CSTS_RDY | spec.CSTS_CFS), timeout_s, "become ready")
        self.check_health()
        bar0[Register.INTMS] = spec.ALL_ONES

    def _execute(
        self, opcode: AdminOpcode, *, nsid: int = 0, prp1: int = 0, cdw10: int, cdw11: int = 0
    ) -> None:
        self._admin.submit([(opcode, 0, nsid, prp1, 0, cdw11 << 32 | cdw10, 0)])
        completed: list[int] = []

        def answered() -> bool:
            self._csts()
            completed.extend(self._admin.reap())
            return bool(completed)

        name = opcode.name.replace("_", " ").title()
        self._wait_until(answered, self.command_timeout_s, f"answer {name}")
        if status := completed[0] >> spec.CQE_STATUS_SHIFT:
            raise self.failure(f"answered {name} with {spec.status_text(status)}")

    def _identify(self, cns: int, nsid: int = 0) -> bytes:
        self._execute(AdminOpcode.IDENTIFY, nsid=nsid, prp1=self._identify_iova, cdw10=cns)
        return self._identify_page.bytes.tobytes()

    def _create_io_queue(self) -> None:
        entries = min(self._cap.mqes + 1, _IO_ENTRIES)
        self.io_queue = queue = QueuePair(self._container, self._device, _IO_QID, entries, self._cap.dstrd)
        size_and_id = entries - 1 << 16 | _IO_QID
        self._execute(AdminOpcode.SET_FEATURES, cdw10=spec.FID_NUMBER_OF_QUEUES)  # one of each kind
        self._execute(
            AdminOpcode.CREATE_IO_COMPLETION_QUEUE, prp1=queue.cq_iova, cdw10=size_and_id, cdw11=spec.QUEUE_PC
        )
        self._execute(
            AdminOpcode.CREATE_IO_SUBMISSION_QUEUE,
            prp1=queue.sq_iova,
            cdw10=size_and_id,
            cdw11=_IO_QID << 16 | spec.QUEUE_PC,
        )

    def _shut_down(self) -> None:
        # Deleting a submission queue completes or aborts every command in it.
        self._execute(AdminOpcode.DELETE_IO_SUBMISSION_QUEUE, cdw10=_IO_QID)
        self._execute(AdminOpcode.DELETE_IO_COMPLETION_QUEUE, cdw10=_IO_QID)
        self._bar0[Register.CC] |= spec.CC_SHN_NORMAL
        timeout_s = min(max(self.identity.rtd3e / 1e6, self.command_timeout_s), _LONGEST_SHUTDOWN_S)
        self._wait_until(
            lambda: self._csts() & spec.CSTS_SHST == spec.CSTS_SHST_COMPLETE, timeout_s, "shut down"
        )
