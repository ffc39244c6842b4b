"""Moves one PCI function from the kernel's NVMe driver to vfio-pci, and back.

`_restore` acts on the state that it finds, however far `bind` came. So one function serves as the
rollback, as the repair after a kill, and as `unbind`.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ntbench.common import bound_drives
from ntbench.common.errors import NtbenchError, RefusedError
from ntbench.common.files import opened, remove_leftovers
from ntbench.hostprep import records
from ntbench.hostprep.bind import vfio
from ntbench.hostprep.changes.files import remove_file, write_file
from ntbench.hostprep.changes.lock import host_lock
from ntbench.hostprep.changes.programs import run_program, settle_udev
from ntbench.hostprep.changes.rollback import explained, rollback_on_failure
from ntbench.hostprep.changes.user import plain_user
from ntbench.hostprep.drives import journal
from ntbench.hostprep.drives.claim import BINDING, Claim, hold
from ntbench.hostprep.drives.guards import is_bound
from ntbench.hostprep.drives.inventory import Drive, aliases, find_drive, formerly_named, read_drive, the_only
from ntbench.hostprep.drives.journal import Binding
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.view import LiveHost

_START_TIMEOUT_S = 60
_POWER_CONTROL = "power/control"
_D3COLD_ALLOWED = "d3cold_allowed"
_DMESG = "`sudo dmesg | tail` may give the reason."
_explained = partial(explained, "the drive", _DMESG, RefusedError)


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


def _power_setting(root: Path, address: str, name: str) -> str | None:
    text = LiveHost(root).read(f"{pci.DEVICES}/{address}/{name}")
    return text and text.strip()


def _set_power(root: Path, address: str, name: str, value: str | None) -> None:
    if value and _power_setting(root, address, name) not in (value, None):
        _write(root, f"{pci.DEVICES}/{address}/{name}", value)
        if _power_setting(root, address, name) != value:
            raise NtbenchError(f"The {name} of {address} did not take its new value.", _DMESG)


def _keep_awake(root: Path, address: str) -> None:
    """vfio-pci's probe lets an idle device fall to D3, from which some drives never return."""
    _set_power(root, address, _POWER_CONTROL, "on")


def _expect_driver(root: Path, address: str, wanted: str | None) -> None:
    if (found := pci.driver(LiveHost(root), address)) != wanted:
        cause = f"{address} has {found or 'no driver'} instead of {wanted or 'no driver'}."
        raise NtbenchError(cause, _DMESG)


def _detach(root: Path, address: str, driver: str) -> None:
    _write(root, f"/sys/bus/pci/drivers/{driver}/unbind", address)
    _expect_driver(root, address, None)


def _hand_over(root: Path, binding: Binding) -> None:
    """Test the group, and give it to the user. Its node vanishes on unbind, so no owner is journaled."""
    vfio.try_group(root, binding.iommu_group)
    settle_udev(root)
    if binding.user_id is not None:
        os.chown(vfio.group_node(root, binding.iommu_group), binding.user_id, -1)
    mark = bound_drives.binding_of(binding.address, root)
    write_file(bound_drives.mark_path(binding.address, root), mark)


@contextmanager
def _unused_group(root: Path, binding: Binding) -> Iterator[None]:
    """Hold the group open. If another process had it, the unbind would block until that one exits."""
    node = vfio.group_node(root, binding.iommu_group)
    with ExitStack() as stack:
        try:
            stack.enter_context(opened(node, os.O_RDWR))
        except OSError as error:
            if error.errno == errno.EBUSY:
                device = node.stat().st_rdev
                number = f"char/{os.major(device)}:{os.minor(device)}"
                users = [str(opener) for opener in LiveHost(root).openers() if opener.device == number]
                raise RefusedError(
                    f"Not unbinding {binding.address}: {', '.join(users) or 'a program'} is using it.",
                    "Wait for that program, or end it. Nothing was changed.",
                ) from error
            if error.errno != errno.ENOENT:
                raise
        yield


def _await_namespaces(root: Path, binding: Binding) -> Drive:
    """The kernel's driver initialises a drive in the background, and detaches if that fails."""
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


def _restore(root: Path, binding: Binding) -> Drive:
    address = binding.address
    if pci.driver(LiveHost(root), address) == "vfio-pci":
        with _unused_group(root, binding):
            _detach(root, address, "vfio-pci")
    _set_power(root, address, _D3COLD_ALLOWED, binding.earlier_d3cold_allowed)
    if pci.driver_override(LiveHost(root), address) == "vfio-pci":
        _set_override(root, address, binding.earlier_override)
    if pci.driver(LiveHost(root), address) is None:
        # Name the driver: a probe would pick vfio-pci if that is configured with this drive's device id.
        _write(root, f"/sys/bus/pci/drivers/{binding.earlier_driver}/bind", address)
    _expect_driver(root, address, binding.earlier_driver)
    drive = _await_namespaces(root, binding)
    _set_power(root, address, _POWER_CONTROL, binding.earlier_power_control)
    settle_udev(root)
    remove_file(bound_drives.mark_path(address, root))
    remove_file(root / journal.group_flag(binding.iommu_group)[1:])
    remove_file(root / journal.path_of(address)[1:])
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
            earlier_power_control=_power_setting(root, drive.address, _POWER_CONTROL),
            earlier_d3cold_allowed=_power_setting(root, drive.address, _D3COLD_ALLOWED),
        )  # fmt: skip


def _take_over(root: Path, held: Claim, binding: Binding) -> None:
    address = binding.address
    write_file(root / journal.path_of(address)[1:], records.dump(binding, version=journal.FORMAT_VERSION))
    write_file(root / journal.group_flag(binding.iommu_group)[1:], "")
    _set_override(root, address, "vfio-pci")
    # The drive may sleep between the probe and `_keep_awake`. At least it keeps its power then.
    _set_power(root, address, _D3COLD_ALLOWED, "0")
    _detach(root, address, binding.earlier_driver)
    held.release()
    _write(root, "/sys/bus/pci/drivers_probe", address)  # succeeds even when the probe fails
    _keep_awake(root, address)
    _expect_driver(root, address, "vfio-pci")
    _hand_over(root, binding)


def _roll_back(root: Path, held: Claim, binding: Binding) -> str:
    held.release()
    with _explained():
        return f"All was rolled back: the kernel has the drive as {_restore(root, binding).name}."


def bind(device: str, confirm: Callable[[Drive], None], root: Path = Path("/")) -> tuple[Binding, bool]:
    """Return the binding, and whether it is new. `confirm` raises to cancel."""
    address = find_drive(LiveHost(root), device).address
    with host_lock(root), _explained():
        settle_udev(root)
        host = LiveHost(root)
        drive = read_drive(host, address)
        if is_bound(drive, host) and (binding := journal.read_binding(host, drive.address)):
            _keep_awake(root, address)
            if drive.address not in bound_drives.marked_addresses(root):  # killed just before its end
                _hand_over(root, binding)
            return binding, False
        with hold(drive, BINDING, root) as held:
            confirm(drive)
            if missing := [name for name in vfio.MODULES if not (root / "sys/module" / name).exists()]:
                run_program(root, ("modprobe", "--all", *missing))
            held.recheck()
            binding = plan_binding(drive, root)
            fix = f"No data was touched. Run `sudo ntbench unbind {address}`, or reboot."
            with rollback_on_failure("binding", partial(_roll_back, root, held, binding), fix), _explained():
                _take_over(root, held, binding)
        return binding, True


def unbind(device: str, root: Path = Path("/")) -> tuple[Drive, bool]:
    """Return the drive as the kernel now shows it, and whether it had been bound."""
    with _explained():
        # The name that a drive had before it was bound wins, even if another drive has that name now.
        host = LiveHost(root)
        address = the_only(formerly_named(host, device) or [find_drive(host, device)], device).address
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
