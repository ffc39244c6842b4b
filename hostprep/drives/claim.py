"""Claims a drive for `bind` or `stage`: holds it with O_EXCL, and runs every guard."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ntbench.common.errors import NtbenchError, RefusedError
from ntbench.hostprep.changes.lock import host_lock
from ntbench.hostprep.changes.programs import settle_udev
from ntbench.hostprep.drives.guards import (
    BIND_GUARDS,
    GUARDS,
    Cause,
    Guard,
    Refusal,
    gravest,
    is_clear,
    refusals,
)
from ntbench.hostprep.drives.inventory import (
    BLOCK,
    Drive,
    NamespaceDevice,
    find_drive,
    list_drives,
    read_drive,
)
from ntbench.hostprep.host.facts import Contents, UnknownError
from ntbench.hostprep.host.probes import contents
from ntbench.hostprep.host.view import Host, LiveHost

_UDEV_PATIENCE_S = 3
_MOST_REASONS = 8


@dataclass(frozen=True)
class Purpose:
    """What a drive is claimed for."""

    action: str  # completes "Not ... /dev/nvme1n1"
    guards: tuple[Guard, ...]
    offer: str = ""  # introduces the other drives that would do


BINDING = Purpose("binding", BIND_GUARDS, "Drives that can be bound")
STAGING = Purpose("staging to", GUARDS, "Drives that can be staged to")
REMOVING = Purpose("removing from", GUARDS)


def _alternatives(purpose: Purpose, drive: Drive, root: Path) -> str:
    host = LiveHost(root)
    with suppress(UnknownError):
        others = [other for other in list_drives(host) if other.address != drive.address]
        if free := [other.name for other in others if is_clear(other, host, purpose.guards)]:
            return f"{purpose.offer}: {', '.join(free)}. "
    return ""


def refuse(purpose: Purpose, drive: Drive, found: list[Refusal], root: Path) -> RefusedError:
    shown = gravest(found)
    lines = [f"Not {purpose.action} {drive.title}: {shown[0].cause.value}."]
    lines += [f"  {refusal.seen}" for refusal in shown[:_MOST_REASONS]]
    if len(shown) > _MOST_REASONS:
        lines.append(f"  and {len(shown) - _MOST_REASONS} more")
    fixes = dict.fromkeys(refusal.fix for refusal in shown[:_MOST_REASONS] if refusal.fix)
    last_line = f"{purpose.offer and _alternatives(purpose, drive, root)}Nothing was changed."
    return RefusedError("\n".join(lines), "\n".join([*fixes, last_line]))


class Claim:
    """A drive that passed the guards, and that nothing else can mount or assemble until `release`."""

    def __init__(self, drive: Drive, purpose: Purpose, erase_serial: str | None, root: Path) -> None:
        self.drive = drive
        self.descriptors: dict[str, int] = {}  # by the namespace's name
        self.foreign_data: tuple[str, ...] = ()  # what `erase_signatures` would destroy, in words
        self._purpose = purpose
        self._erase_serial = erase_serial
        self._root = root
        self._contents: dict[str, Contents] = {}

    def _refuse(self, *found: Refusal) -> RefusedError:
        return refuse(self._purpose, self.drive, list(found), self._root)

    def _hold(self, namespace: NamespaceDevice, writable: bool, host: Host) -> None:
        access = os.O_RDWR if writable else os.O_RDONLY
        descriptor = os.open(self._root / namespace.path[1:], os.O_EXCL | access)
        self.descriptors[namespace.name] = descriptor
        node = os.fstat(descriptor)
        number = f"{os.major(node.st_rdev)}:{os.minor(node.st_rdev)}"
        if not stat.S_ISBLK(node.st_mode) or number != host.require(f"{BLOCK}/{namespace.name}/dev"):
            raise UnknownError(f"{namespace.path} is not the device that the kernel knows by that name")
        # udev leaves a drive alone while this lock is held, and holds it itself only for moments.
        deadline = time.monotonic() + _UDEV_PATIENCE_S
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UnknownError(f"another program has locked {namespace.path}") from None
                time.sleep(0.05)

    def take(self, writable: bool) -> None:
        host, failures = LiveHost(self._root), []
        for namespace in self.drive.namespaces:
            try:
                self._hold(namespace, writable, host)
            except OSError as error:
                failures.append(Refusal(Cause.UNKNOWN, f"{namespace.path} cannot be held: {error.strerror}"))
            except UnknownError as error:
                failures.append(Refusal(Cause.UNKNOWN, str(error)))
        self._contents = self._check()  # the guards explain a failure better than its errno
        if failures:
            raise self._refuse(*failures)

    def _check(self) -> dict[str, Contents]:
        host = LiveHost(self._root)
        host.answers |= {
            ("busy", f"/dev/{name}"): False for name in self.descriptors
        }  # our own O_EXCL does not count
        if read_drive(host, self.drive.address) != self.drive:
            raise self._refuse(Refusal(Cause.UNKNOWN, "it changed while it was being checked", "Try again."))
        found = refusals(self.drive, host, self._purpose.guards)
        if found and (self._erase_serial is None or found[0].cause is not Cause.DATA):
            raise self._refuse(*found)
        serial_matches = self.drive.serial and self._erase_serial == self.drive.serial
        if self._erase_serial is not None and not serial_matches:
            raise RefusedError(
                f"Not {self._purpose.action} {self.drive.title}: "
                f"its serial number is not {self._erase_serial!r}.",
                "Check which drive you mean: `lsblk -d -o NAME,MODEL,SERIAL`. Nothing was changed.",
            )
        self.foreign_data = tuple(refusal.seen for refusal in found)
        return {namespace.name: host.contents(namespace.path) for namespace in self.drive.namespaces}

    def recheck(self) -> None:
        """Run every guard again. Call this after the confirmation, which may have taken hours."""
        if self._check() != self._contents:
            raise self._refuse(Refusal(Cause.IN_USE, "something wrote to it while it was held"))

    def erase_signatures(self) -> None:
        """Blank each namespace that holds foreign data. Only a claim with `erase_serial` can have any."""
        for name, found in self._contents.items():
            if found.is_foreign:
                try:
                    contents.erase(self.descriptors[name])
                except OSError as error:
                    raise NtbenchError(
                        f"Cannot erase /dev/{name}: {error.strerror}.", "Look for the drive in `sudo dmesg`."
                    ) from error

    def release(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


@contextmanager
def hold(
    drive: Drive, purpose: Purpose, root: Path, erase_serial: str | None = None, *, writable: bool = False
) -> Iterator[Claim]:
    """Like `claim`, for a caller that already has the host lock and the drive."""
    held = Claim(drive, purpose, erase_serial, root)
    try:
        held.take(writable)
        yield held
    finally:
        held.release()


def examine(device: str, purpose: Purpose, root: Path = Path("/")) -> Drive:
    """Run the guards without holding the drive. Without root, this always refuses."""
    host = LiveHost(root)
    drive = find_drive(host, device)
    if found := refusals(drive, host, purpose.guards):
        raise refuse(purpose, drive, found, root)
    return drive


@contextmanager
def claim(
    device: str,
    purpose: Purpose,
    *,
    erase_serial: str | None = None,
    writable: bool = False,
    root: Path = Path("/"),
) -> Iterator[Claim]:
    """Hold the drive that `device` names, or raise RefusedError.

    With its `erase_serial`, a drive may hold foreign data, if it is idle and nothing boots from it.
    """
    drive = find_drive(LiveHost(root), device)
    with host_lock(root):
        settle_udev(root)
        with hold(drive, purpose, root, erase_serial, writable=writable) as held:
            yield held
