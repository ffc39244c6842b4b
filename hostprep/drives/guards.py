"""Whether a drive may be taken from the kernel. Each guard is a pure function of the drive and the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum

from ntbench.common.sizes import format_size
from ntbench.common.text import printable
from ntbench.hostprep.drives import journal, references
from ntbench.hostprep.drives.inventory import BLOCK, Drive, controller_folder, partitions_of
from ntbench.hostprep.drives.usage import uses_of
from ntbench.hostprep.drives.volumes import volumes, volumes_of
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import Signature, UnknownError
from ntbench.hostprep.host.view import Host


class Cause(Enum):
    """Why a drive is refused, most serious first. Only DATA can be overridden, by `stage --erase`."""

    BOOT = "it is the boot drive"
    OTHER_BOOT = "it is another system's boot drive"
    IN_USE = "it is in use"
    NAMED = "the system's configuration names it"
    UNFIT = "VFIO cannot take it"
    UNKNOWN = "ntbench cannot tell whether it is safe"
    DATA = "it holds data"


@dataclass(frozen=True)
class Refusal:
    cause: Cause
    seen: str
    fix: str = ""


_SIGNATURE_NAMES = {
    "crypto_LUKS": "a LUKS volume", "LVM2_member": "an LVM volume", "linux_raid_member": "a RAID member",
    "isw_raid_member": "an Intel RAID member", "zfs_member": "a ZFS member",
    "ntfs": "NTFS", "gpt": "a GPT partition table",
    "dos": "an MBR partition table", "PMBR": "a protective MBR",
}  # fmt: skip
_CONTAINERS = ("LVM2_member", "crypto_LUKS", "linux_raid_member", "isw_raid_member", "bcache")
# udev briefly opens a drive, read-only, after every change.
_UDEV_PROGRAMS = ("systemd-udevd", "(udev-worker)")
_KERNEL_DIRECT = "`stage` and the staged source need no binding."
_ERASE = "If none of it is needed, `sudo ntbench stage MODEL {} --erase SERIAL` destroys it."


def is_bound(drive: Drive, host: Host) -> bool:
    return drive.driver == "vfio-pci" and journal.read_binding(host, drive.address) is not None


def partial_view(drive: Drive, host: Host) -> Iterator[Refusal]:
    if reason := host.process().container:
        yield Refusal(Cause.UNKNOWN, f"{reason}, so it cannot see who uses the drive", "Run it on the host.")
    if drive.problem:
        yield Refusal(Cause.UNKNOWN, drive.problem, "Look for the drive in `sudo dmesg`.")
    elif drive.driver == "nvme" and not drive.namespaces:
        yield Refusal(Cause.UNKNOWN, "it shows no namespace", "Wait for the kernel's scan, or create one.")
    for namespace in drive.namespaces:
        if not namespace.size_bytes:
            yield Refusal(Cause.UNKNOWN, f"the kernel cannot read the format of {namespace.name}")


def not_with_the_kernel(drive: Drive, host: Host) -> Iterator[Refusal]:
    binding = journal.read_binding(host, drive.address)
    unbind = f"sudo ntbench unbind {drive.address}"
    if binding and drive.driver == "vfio-pci":
        yield Refusal(Cause.IN_USE, "it is bound to vfio-pci", unbind)
    elif binding and (drive.driver is None or pci.driver_override(host, drive.address) == "vfio-pci"):
        yield Refusal(Cause.UNKNOWN, "an earlier bind or unbind was cut short", unbind)
    elif drive.driver is None:
        fix = f"echo {drive.address} | sudo tee /sys/bus/pci/drivers_probe"
        yield Refusal(Cause.UNKNOWN, "it has no driver, so its contents cannot be examined", fix)
    elif drive.driver != "nvme":
        seen = f"something else gave it to {drive.driver}, perhaps for a virtual machine"
        yield Refusal(Cause.IN_USE, seen, "Give it back with the tool that took it.")


def not_isolated(drive: Drive, host: Host) -> Iterator[Refusal]:
    if pci.is_behind_vmd(drive.address):
        fix = f"Turn VMD off in the firmware, unless a system boots through it. {_KERNEL_DIRECT}"
        yield Refusal(Cause.UNFIT, "it is behind Intel VMD", fix)
    elif not pci.has_iommu(host) or pci.iommu_group(host, drive.address) is None:
        fix = f"`ntbench doctor` says how to turn it on. {_KERNEL_DIRECT}"
        yield Refusal(Cause.UNFIT, "it has no IOMMU", fix)
    elif mates := pci.group_mates(host, drive.address):
        fix = f"Move the drive to a slot that is wired to the CPU. {_KERNEL_DIRECT}"
        yield Refusal(Cause.UNFIT, f"it shares its IOMMU group with {', '.join(mates)}", fix)


def virtual_functions(drive: Drive, host: Host) -> Iterator[Refusal]:
    if host.hint(f"{pci.DEVICES}/{drive.address}/sriov_numvfs") not in ("", "0"):
        yield Refusal(Cause.IN_USE, "it has SR-IOV virtual functions, which would go with it")


def in_use(drive: Drive, host: Host) -> Iterator[Refusal]:
    uses = uses_of(drive, host)
    for use in uses:
        yield Refusal(Cause.BOOT, str(use)) if use.boots else Refusal(Cause.IN_USE, str(use), use.fix)
    for namespace in () if uses else drive.namespaces:
        if host.busy(namespace.path):
            yield Refusal(
                Cause.IN_USE,
                f"{namespace.name} is claimed: by a mount in another mount namespace, a lazy unmount "
                "that is still busy, a pool, a cache or a program",
                f"sudo grep -l {namespace.name} /proc/*/mounts",
            )


def _device_numbers(drive: Drive, host: Host) -> dict[str, str]:
    """The name of each device node of the drive, by its device number as written in /sys/dev."""
    disks = [namespace.name for namespace in drive.namespaces]
    blocks = disks + [partition for disk in disks for partition in partitions_of(host, disk)]
    numbers = {f"block/{host.require(f'{BLOCK}/{name}/dev')}": name for name in blocks}
    numbers[f"char/{host.require(f'{controller_folder(drive)}/dev')}"] = str(drive.controller)
    generic = {f"ng{disk.removeprefix('nvme')}" for disk in disks} & {*host.folder("/sys/class/nvme-generic")}
    return numbers | {f"char/{host.require(f'/sys/class/nvme-generic/{name}/dev')}": name for name in generic}


def held_open(drive: Drive, host: Host) -> Iterator[Refusal]:
    if drive.controller:
        numbers = _device_numbers(drive, host)
        for opener in host.openers():
            if opener.device in numbers and opener.program not in _UDEV_PROGRAMS:
                seen = f"/dev/{numbers[opener.device]} is held open by {opener}"
                yield Refusal(Cause.IN_USE, seen, "Wait for that program, or end it.")


def named_in_configuration(drive: Drive, host: Host) -> Iterator[Refusal]:
    wanted = references.references(host)
    for volume in volumes_of(drive, host):
        for reference in wanted:
            if references.names(host, reference.spec, volume):
                seen = f"{volume.name} is named in {reference.place}"
                fix = f"If it is no longer needed, take it out of {reference.place}."
                yield Refusal(Cause.BOOT, seen) if reference.boots else Refusal(Cause.NAMED, seen, fix)


def may_hide_what_is_named(drive: Drive, host: Host) -> Iterator[Refusal]:
    """The volumes inside an inactive LVM, LUKS or RAID have names that cannot be read from outside."""
    for volume in volumes_of(drive, host):
        closed = any(signature.kind in _CONTAINERS for signature in volume.signatures)
        if closed and not host.folder(f"{BLOCK}/{volume.name}/holders"):
            for place in dict.fromkeys(reference.place for reference in references.absent_devices(host)):
                seen = f"{place} names a device that is absent, and it may lie inside {volume.name}"
                yield Refusal(Cause.UNKNOWN, seen, f"Attach that device, or take it out of {place}.")


def efi_partition(drive: Drive, host: Host) -> Iterator[Refusal]:
    for volume in volumes_of(drive, host):
        if volume.partition and volume.partition.kind == "efi":
            fix = "If that system is no longer needed, delete its partitions yourself first."
            yield Refusal(Cause.OTHER_BOOT, f"{volume.name} is an EFI system partition", fix)


def _describe(signature: Signature) -> str:
    label = f' "{signature.label}"' if signature.label else ""
    return _SIGNATURE_NAMES.get(signature.kind, signature.kind) + label


def foreign_signatures(drive: Drive, host: Host) -> Iterator[Refusal]:
    for namespace in drive.namespaces:
        found = list(volumes(host, namespace))
        ours = [v for v in found if v.partition and v.partition.kind == "staged"]
        for volume in found:
            # A GPT is reported through its partitions; `foreign_bytes` refuses one that has none.
            kinds = [_describe(s) for s in volume.signatures if s.kind not in ("gpt", "PMBR")]
            if kinds or (volume.partition and [volume] != ours):
                what = f"holds {' and '.join(kinds)}" if kinds else "is a partition"
                yield Refusal(Cause.DATA, f"{volume.name} {what}", _ERASE.format(drive.address))


def foreign_bytes(drive: Drive, host: Host) -> Iterator[Refusal]:
    explained = any(foreign_signatures(drive, host))
    for namespace in drive.namespaces:
        contents = host.contents(namespace.path)
        if contents.is_foreign and not explained:
            offset = format_size(contents.data_at_bytes or 0)
            what = f"no signature, but it is not blank: there is data at offset {offset}"
            if contents.signatures:
                what = "a partition table" + (
                    ", and unknown data in its partition" if contents.partitions else ""
                )
            yield Refusal(Cause.DATA, f"{namespace.name} has {what}", _ERASE.format(drive.address))


Guard = Callable[[Drive, Host], Iterator[Refusal]]
GUARDS: tuple[Guard, ...] = (
    partial_view, not_with_the_kernel, virtual_functions, in_use, held_open,
    named_in_configuration, may_hide_what_is_named, efi_partition, foreign_signatures, foreign_bytes,
)  # fmt: skip
BIND_GUARDS = (not_isolated, *GUARDS)  # `stage` writes through the kernel, and so needs no IOMMU


def _cannot_tell(error: UnknownError, host: Host) -> Refusal:
    with suppress(UnknownError):
        if not host.process().is_root:
            return Refusal(Cause.UNKNOWN, "only root can examine it fully", "Run the command with sudo.")
    return Refusal(Cause.UNKNOWN, str(error))


def refusals(drive: Drive, host: Host, guards: Sequence[Guard] = BIND_GUARDS) -> list[Refusal]:
    """Every reason not to take the drive, most serious first."""
    found = []
    for guard in guards:
        try:
            for refusal in guard(drive, host):
                found.append(refusal)  # what came before an error still counts
        except UnknownError as error:
            found.append(_cannot_tell(error, host))
    clean = (Refusal(refusal.cause, printable(refusal.seen), printable(refusal.fix)) for refusal in found)
    return sorted(dict.fromkeys(clean), key=lambda refusal: list(Cause).index(refusal.cause))


def is_clear(drive: Drive, host: Host, guards: Sequence[Guard]) -> bool:
    """Like `not refusals(...)`, but stops at the first refusal, so that a drive in use is never read."""
    try:
        return not any(refusal for guard in guards for refusal in guard(drive, host))
    except UnknownError:
        return False


def gravest(found: list[Refusal]) -> list[Refusal]:
    """The refusals to show. Advice on freeing a boot drive, or on erasing a drive in use, is left out."""
    causes = {Cause.BOOT} if found[0].cause is Cause.BOOT else set(Cause) - {Cause.DATA}
    only_data_known = all(refusal.cause in (Cause.DATA, Cause.UNKNOWN) for refusal in found)
    return found if only_data_known else [refusal for refusal in found if refusal.cause in causes]
