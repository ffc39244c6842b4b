"""Hands one PCI function to vfio-pci, and back.

`_restore` looks at the state that it finds, not at how far `bind` came. So the same code is the
rollback, the repair after a kill, and `unbind`.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ntbench.common import bound_drives
from ntbench.common.errors import NtbenchError, RefusedError
from ntbench.common.files import opened, remove_leftovers
from ntbench.hostprep import records
from ntbench.hostprep.bind import vfio
from ntbench.hostprep.changes.files import remove_file, write_file
from ntbench.hostprep.changes.lock import host_lock
from ntbench.hostprep.changes.programs import run_program, settle_udev
from ntbench.hostprep.changes.user import plain_user
from ntbench.hostprep.drives import journal
from ntbench.hostprep.drives.claim import Claim, hold
from ntbench.hostprep.drives.guards import is_bound
from ntbench.hostprep.drives.inventory import Drive, aliases, find_drive, formerly_named, read_drive, the_only
from ntbench.hostprep.drives.journal import Binding
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import LiveHost

_START_TIMEOUT_S = 60
_DMESG = "`sudo dmesg | tail` may give the reason."


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NtbenchError(
            f"Cannot change {error.filename or 'the drive'}: {error.strerror}.", _DMESG
        ) from error
    except UnknownError as error:
        raise RefusedError(f"Cannot go on: {error}.", _DMESG) from error


def _write(root: Path, path: str, value: str) -> None:
    try:
        with opened(root / path[1:], os.O_WRONLY) as descriptor:
            os.write(descriptor, f"{value}\n".encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


def _set_override(root: Path, address: str, driver: str) -> None:
    _write(root, f"{pci.DEVICES}/{address}/driver_override", driver)
    if pci.driver_override(LiveHost(root), address) != driver:
        raise NtbenchError(f"The driver_override of {address} did not take its new value.", _DMESG)


def _expect_driver(root: Path, address: str, wanted: str | None) -> None:
    if (found := pci.driver(LiveHost(root), address)) != wanted:
        raise NtbenchError(
            f"{address} has {found or 'no driver'} instead of {wanted or 'no driver'}.", _DMESG
        )


def _detach(root: Path, address: str, driver: str) -> None:
    _write(root, f"/sys/bus/pci/drivers/{driver}/unbind", address)
    _expect_driver(root, address, None)


def _attach(root: Path, address: str, driver: str) -> None:
    _write(root, "/sys/bus/pci/drivers_probe", address)  # succeeds even when the probe fails
    _expect_driver(root, address, driver)


def _load_modules(root: Path) -> None:
    if missing := [module for module in vfio.MODULES if not (root / "sys/module" / module).exists()]:
        run_program(root, ("modprobe", "--all", *missing))


def _hand_over(root: Path, binding: Binding) -> None:
    """The node is new and goes with the binding, so it has no earlier owner to put back."""
    settle_udev(root)
    if binding.user_id is not None:
        os.chown(vfio.group_node(root, binding.iommu_group), binding.user_id, -1)
    mark = bound_drives.binding_of(binding.address, root)
    write_file(bound_drives.mark_path(binding.address, root), mark)


@contextmanager
def _unused_group(root: Path, binding: Binding) -> Iterator[None]:
    """Keep others out of the group: vfio-pci would block its unbinding until they end."""
    node = vfio.group_node(root, binding.iommu_group)
    with ExitStack() as stack:
        try:
            stack.enter_context(opened(node, os.O_RDWR))
        except OSError as error:
            if error.errno == errno.EBUSY:
                device = node.stat().st_rdev
                number = f"char/{os.major(device)}:{os.minor(device)}"
                users = [
                    f"{o.program} (process {o.pid})" for o in LiveHost(root).openers() if o.device == number
                ]
                raise RefusedError(
                    f"Not unbinding {binding.address}: {', '.join(users) or 'a program'} is using it.",
                    "Wait for that program, or end it. Nothing was changed.",
                ) from error
            if error.errno != errno.ENOENT:
                raise
        yield


def _await_namespaces(root: Path, binding: Binding) -> Drive:
    """The kernel's driver starts a drive in the background, and lets go of it if that fails."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while (drive := read_drive(LiveHost(root), binding.address)).driver == binding.earlier_driver:
        nodes = [root / namespace.path[1:] for namespace in drive.namespaces]
        whole = drive.size_bytes >= binding.size_bytes or drive.serial != binding.serial
        if nodes and not drive.problem and whole and all(node.exists() for node in nodes):
            return drive
        if time.monotonic() > deadline:
            if not drive.problem:  # somebody removed a namespace meanwhile
                return drive
            break
        time.sleep(0.02)
    raise NtbenchError(f"The kernel's driver could not start {binding.address}.", _DMESG)


def _forget(root: Path, binding: Binding) -> None:
    remove_file(bound_drives.mark_path(binding.address, root))
    remove_file(root / journal.group_flag(binding.iommu_group)[1:])
    remove_file(root / journal.path_of(binding.address)[1:])


def _restore(root: Path, binding: Binding) -> Drive:
    address = binding.address
    if pci.driver(LiveHost(root), address) == "vfio-pci":
        with _unused_group(root, binding):
            _detach(root, address, "vfio-pci")
    if pci.driver_override(LiveHost(root), address) == "vfio-pci":
        _set_override(root, address, binding.earlier_override)
    if pci.driver(LiveHost(root), address) is None:
        # By name, not by a probe: vfio-pci would win that, if it was told this drive's vendor and device id.
        _write(root, f"/sys/bus/pci/drivers/{binding.earlier_driver}/bind", address)
    _expect_driver(root, address, binding.earlier_driver)
    drive = _await_namespaces(root, binding)
    settle_udev(root)
    _forget(root, binding)
    return drive


def plan_binding(drive: Drive, root: Path = Path("/")) -> Binding:
    host, user = LiveHost(root), plain_user()
    with _explained():
        return Binding(
            drive.address, drive.model, drive.serial, drive.size_bytes, aliases(host, drive),
            iommu_group=str(pci.iommu_group(host, drive.address)),
            earlier_driver=str(drive.driver),
            earlier_override=pci.driver_override(host, drive.address),
            user_id=user.uid if user else None,
        )  # fmt: skip


def _take_over(root: Path, held: Claim, binding: Binding) -> None:
    address = binding.address
    write_file(root / journal.path_of(address)[1:], records.dump(binding, version=journal.FORMAT_VERSION))
    write_file(root / journal.group_flag(binding.iommu_group)[1:], "")
    _set_override(root, address, "vfio-pci")
    _detach(root, address, binding.earlier_driver)
    held.release()
    _attach(root, address, "vfio-pci")
    vfio.try_group(root, binding.iommu_group)
    _hand_over(root, binding)


def _roll_back(root: Path, binding: Binding, failure: BaseException) -> None:
    cause = str(failure) if isinstance(failure, NtbenchError) else "The binding was interrupted."
    try:
        with _explained():
            drive = _restore(root, binding)
    except NtbenchError as error:
        fix = f"No data was touched. Run `sudo ntbench unbind {binding.address}`, or reboot."
        raise NtbenchError(f"{cause}\nThe rollback failed too: {error.cause}", fix) from failure
    if isinstance(failure, NtbenchError):
        raise NtbenchError(
            cause, f"All was rolled back: the kernel has the drive as {drive.name}."
        ) from failure


def bind(device: str, confirm: Callable[[Drive], None], root: Path = Path("/")) -> tuple[Binding, bool]:
    """Returns the binding, and whether it is new. `confirm` raises to call it off."""
    address = find_drive(LiveHost(root), device).address
    with host_lock(root), _explained():
        settle_udev(root)
        host = LiveHost(root)
        drive = read_drive(host, address)
        if is_bound(drive, host) and (binding := journal.read_binding(host, drive.address)):
            if drive.address not in bound_drives.marked_addresses(root):  # cut short at its last steps
                vfio.try_group(root, binding.iommu_group)
                _hand_over(root, binding)
            return binding, False
        with hold(drive, "binding", root) as held:
            confirm(drive)
            _load_modules(root)
            held.recheck()
            binding = plan_binding(drive, root)
            try:
                with _explained():
                    _take_over(root, held, binding)
            except BaseException as failure:
                held.release()
                _roll_back(root, binding, failure)
                raise
        return binding, True


def _drive_to_unbind(host: LiveHost, device: str) -> Drive:
    """A name that the drive had before it was bound counts first, though another may have it by now."""
    return the_only(formerly_named(host, device) or [find_drive(host, device)], device)


def unbind(device: str, root: Path = Path("/")) -> tuple[Drive, bool]:
    """Returns the drive as the kernel has it now, and whether anything had to be done."""
    with _explained():
        address = _drive_to_unbind(LiveHost(root), device).address
    with host_lock(root), _explained():
        host = LiveHost(root)
        drive = read_drive(host, address)
        if binding := journal.read_binding(host, drive.address):
            return _restore(root, binding), True
        remove_leftovers(root / journal.path_of(drive.address)[1:])
        if drive.driver != "nvme":
            raise RefusedError(
                f"Not unbinding {drive.address}: it has {drive.driver or 'no driver'}, not from ntbench.",
                "Give it back with the tool that took it, or reboot. Nothing was changed.",
            )
        return drive, False
