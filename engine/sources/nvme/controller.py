"""Brings a controller up, resets it and shuts it down."""

import time
from collections.abc import Callable
from contextlib import suppress

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.sources.nvme import host_memory, spec
from ntbench.engine.sources.nvme.admin import AdminCommand, AdminQueue
from ntbench.engine.sources.nvme.prp import LONGEST_TRANSFER_BYTES
from ntbench.engine.sources.nvme.queues import QueuePair
from ntbench.engine.sources.nvme.spec import AdminOpcode, Register
from ntbench.engine.sources.nvme.vfio import Container, VfioDevice

# The Command register in PCI configuration space, in the names of <linux/pci_regs.h>
PCI_COMMAND = 0x04
PCI_COMMAND_MEMORY = 1 << 1
PCI_COMMAND_MASTER = 1 << 2
PCI_COMMAND_INTX_DISABLE = 1 << 10

MOST_RETRIES = 5

_ADMIN_ENTRIES = 32
_IO_ENTRIES = 1024
_IO_QID = 1
_LONGEST_SHUTDOWN_S = 60.0
_MOST_NAMESPACES = 1024
_POLL_S = 0.001
_RUN_AGAIN = "Run again, which resets it. If this repeats, check its seating and cooling, and `sudo dmesg`."


class Controller:
    """Call `start`, and then `stop` whether or not that succeeded."""

    # These two and `MOST_RETRIES` are Linux's defaults.
    admin_timeout_s = 60.0
    io_timeout_s = 30.0
    teardown_timeout_s = 10.0  # shorter, since Ctrl-C waits for it
    interval_s = 0.25  # between two checks of the controller's health, and between two tries of a command
    identity: spec.IdentifyController

    def __init__(self, container: Container, device: VfioDevice) -> None:
        self.address = device.address
        self.host_memory_problem = ""  # why a drive that asks for a Host Memory Buffer has none
        self._container = container
        self._device = device
        self._bar0 = device.bar0
        self._running = False
        self._lend_command: AdminCommand | None = None
        self._lent = False

    def start(self) -> None:
        self._csts()
        cap = self._capabilities()
        if cap.mpsmin or not cap.css_nvm:
            raise UnavailableError(
                f"The drive {self.address} lacks 4 KiB memory pages or the NVM command set.",
                "Use --source staged or direct.",
            )
        container, device = self._container, self._device
        self.admin = AdminQueue(QueuePair(container, device, 0, _ADMIN_ENTRIES, cap.dstrd))
        self.io_queue = QueuePair(container, device, _IO_QID, min(cap.mqes + 1, _IO_ENTRIES), cap.dstrd)
        self.page = HostBuffer(PAGE_BYTES)  # for the data of admin commands
        self.page_iova = container.map(self.page)
        self._enable()
        self.identity = spec.IdentifyController.parse(self._identify(spec.CNS_CONTROLLER))
        self._create_io_queue()

    def reset(self) -> None:
        """Drop every command in flight, and come back with empty queues."""
        self._enable()
        self._lend()
        self._create_io_queue()

    def stop(self) -> None:
        """Shut down cleanly if the controller still answers. It can do no DMA afterwards."""
        try:
            with suppress(NtbenchError):
                if self._running:
                    self._running = False
                    self._shut_down()
            with suppress(NtbenchError):
                if self._lent:
                    self._disable()
        finally:
            with suppress(OSError):  # the device is gone
                self._set_bus_master(enabled=False)

    def lend_host_memory(self) -> None:
        """Give the drive the Host Memory Buffer that it asks for. A drive works without it, but slower."""
        if self.identity.hmpre:
            try:
                self._lend_command = host_memory.map_host_memory(self._container, self.identity)
            except UnavailableError as error:
                self.host_memory_problem = f"{error.cause} {error.fix}".strip()
            self._lend()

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

    def check_health(self) -> str | None:
        """Return a fault that a reset may cure, and raise one that it cannot."""
        if self._device.release_requested():
            raise NtbenchError(
                f"The drive {self.address} is being removed or unbound.", "Bind it again, then run again."
            )
        csts = self._csts()
        if csts & spec.CSTS_CFS:
            return "reports a fatal error"
        return None if csts & spec.CSTS_RDY else "is no longer ready"

    def failure(self, what: str, fix: str = _RUN_AGAIN) -> NtbenchError:
        """The error for a controller that can no longer be relied on to answer."""
        self._running = False
        return NtbenchError(f"The drive {self.address} {what}.", fix)

    def _set_bus_master(self, *, enabled: bool) -> None:
        """Allow or forbid all DMA by the device. Its registers stay reachable and INTx stays off."""
        command = int.from_bytes(self._device.read_config(PCI_COMMAND, 2), "little")
        command |= PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE
        command = command | PCI_COMMAND_MASTER if enabled else command & ~PCI_COMMAND_MASTER
        self._device.write_config(PCI_COMMAND, command.to_bytes(2, "little"))

    def _csts(self) -> int:
        csts = self._bar0[Register.CSTS]
        if csts == spec.ALL_ONES:
            raise self.failure(
                "has been removed, has lost its link, or does not wake from sleep (D3)",
                "Unbind it and bind it again. If that fails, power the machine off and on.",
            )
        return csts

    def _capabilities(self) -> spec.Capabilities:
        return spec.Capabilities.parse(self._bar0[Register.CAP] | self._bar0[Register.CAP + 1] << 32)

    def _ready_timeout_s(self) -> float:
        """CAP.TO can change once CC is written, and can be too small to hold what CRTO says."""
        cap = self._capabilities()
        crwmt = self._bar0[Register.CRTO] & spec.CRTO_CRWMT if cap.crwms else 0
        return (max(cap.to, crwmt) + 1) / 2

    def _wait_until(self, done: Callable[[], object], timeout_s: float, action: str) -> None:
        deadline_s = time.monotonic() + timeout_s
        while True:
            late = time.monotonic() > deadline_s
            if done():
                return
            if late:
                raise self.failure(f"did not {action} within {timeout_s:g} s")
            time.sleep(_POLL_S)

    def _disable(self) -> None:
        self._running = False
        if self._csts() & (spec.CSTS_RDY | spec.CSTS_CFS) == spec.CSTS_RDY:
            with suppress(NtbenchError):  # the reset takes the buffer from a drive that will not give it up
                self._release()
        self._bar0[Register.CC] = 0
        self._wait_until(lambda: not self._csts() & spec.CSTS_RDY, self._ready_timeout_s(), "reset")
        self._lent = False

    def _enable(self) -> None:
        self._disable()
        bar0, admin = self._bar0, self.admin.pair
        self.admin.rewind()
        bar0[Register.AQA] = _ADMIN_ENTRIES - 1 << 16 | _ADMIN_ENTRIES - 1
        for register, iova in ((Register.ASQ, admin.sq_iova), (Register.ACQ, admin.cq_iova)):
            bar0[register + 1], bar0[register] = divmod(iova, 2**32)
        self._set_bus_master(enabled=True)
        # Some controllers want their configuration before the write that enables them.
        bar0[Register.CC] = spec.CC_IOSQES | spec.CC_IOCQES
        timeout_s = self._ready_timeout_s()
        bar0[Register.CC] = spec.CC_IOSQES | spec.CC_IOCQES | spec.CC_EN
        self._wait_until(lambda: self._csts() & (spec.CSTS_RDY | spec.CSTS_CFS), timeout_s, "become ready")
        if fault := self.check_health():
            raise self.failure(fault)
        bar0[Register.INTMS] = spec.ALL_ONES

    def _try_once(self, command: AdminCommand, timeout_s: float) -> int:
        cid, status = self.admin.submit(command), None

        def answered() -> bool:
            nonlocal status
            self._csts()
            status = self.admin.status(cid)
            return status is not None

        self._wait_until(answered, timeout_s, f"answer {command.name}")
        assert status is not None
        return status

    def _try(self, command: AdminCommand, timeout_s: float) -> int:
        """Return the status of the last try."""
        status = self._try_once(command, timeout_s)
        for _ in range(MOST_RETRIES):
            if status and not status & spec.STATUS_DNR:
                time.sleep(self.interval_s)
                status = self._try_once(command, timeout_s)
        return status

    def _execute(self, command: AdminCommand, timeout_s: float | None = None) -> None:
        if status := self._try(command, timeout_s or self.admin_timeout_s):
            raise self.failure(f"answered {command.name} with {spec.status_text(status)}")

    def _identify(self, cns: int, nsid: int = 0) -> bytes:
        self._execute(AdminCommand(AdminOpcode.IDENTIFY, nsid, self.page_iova, cns))
        return self.page.bytes.tobytes()

    def _lend(self) -> None:
        if self._lend_command:
            self._lent = True  # even if no answer comes
            if status := self._try(self._lend_command, self.admin_timeout_s):
                self._lend_command, self._lent = None, False
                self.host_memory_problem = f"It refused ours with {spec.status_text(status)}."

    def _release(self) -> None:
        if self._lent:
            self._execute(host_memory.RELEASE, self.teardown_timeout_s)
            self._lent = False

    def _create_io_queue(self) -> None:
        queue = self.io_queue
        queue.rewind()
        size_and_id = queue.entries - 1 << 16 | _IO_QID
        self._execute(AdminCommand(AdminOpcode.SET_FEATURES, cdw10=spec.FID_NUMBER_OF_QUEUES))  # one of each
        for opcode, iova, cdw11 in (
            (AdminOpcode.CREATE_IO_COMPLETION_QUEUE, queue.cq_iova, spec.QUEUE_PC),
            (AdminOpcode.CREATE_IO_SUBMISSION_QUEUE, queue.sq_iova, _IO_QID << 16 | spec.QUEUE_PC),
        ):
            self._execute(AdminCommand(opcode, prp1=iova, cdw10=size_and_id, cdw11=cdw11))
        self._running = True

    def _shut_down(self) -> None:
        # Deleting a submission queue completes or aborts every command in it.
        for opcode in (AdminOpcode.DELETE_IO_SUBMISSION_QUEUE, AdminOpcode.DELETE_IO_COMPLETION_QUEUE):
            self._execute(AdminCommand(opcode, cdw10=_IO_QID), self.teardown_timeout_s)
        self._release()
        self._bar0[Register.CC] |= spec.CC_SHN_NORMAL
        timeout_s = min(max(self.identity.rtd3e / 1e6, self.teardown_timeout_s), _LONGEST_SHUTDOWN_S)
        self._wait_until(
            lambda: self._csts() & spec.CSTS_SHST == spec.CSTS_SHST_COMPLETE, timeout_s, "shut down"
        )
