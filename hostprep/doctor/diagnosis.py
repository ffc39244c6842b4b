"""All that `doctor` reports, as plain data."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ntbench.common.bound_drives import mark_path
from ntbench.common.text import printable
from ntbench.hostprep.doctor.checks import gpu, ntransformer, nvme, system
from ntbench.hostprep.doctor.checks.finding import Finding
from ntbench.hostprep.drives.guards import Cause, gravest, is_bound, refusals
from ntbench.hostprep.drives.inventory import Drive, list_drives
from ntbench.hostprep.drives.volumes import volumes_of
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host


@dataclass(frozen=True)
class Readiness:
    name: str
    ready: bool
    note: str = ""


@dataclass(frozen=True)
class DriveVerdict:
    address: str
    title: str
    driver: str | None
    verdict: Literal["bindable", "bound", "refused", "unknown"]
    summary: str
    reasons: tuple[str, ...] = ()
    fixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    checks: tuple[Finding, ...]
    ntransformer: tuple[ntransformer.Requirement, ...]
    backends: tuple[Readiness, ...]
    sources: tuple[Readiness, ...]
    drives: tuple[DriveVerdict, ...]


def findings(host: Host) -> tuple[Finding, ...]:
    return tuple(
        finding for check in (*system.CHECKS, *gpu.CHECKS, *nvme.CHECKS) for finding in check.run(host)
    )


def _verdict(drive: Drive, host: Host) -> DriveVerdict:
    identity = drive.address, printable(drive.title), drive.driver
    with suppress(UnknownError):  # the guards below report this
        if is_bound(drive, host):
            fix = f"To end that: sudo ntbench unbind {drive.address}"
            return DriveVerdict(*identity, "bound", "is bound", fixes=(fix,))
    if not (found := refusals(drive, host)):
        staged = any(host.contents(namespace.path).is_staged for namespace in drive.namespaces)
        holds = (
            "it holds only staged models" if staged else "no signature was found, and all samples are blank"
        )
        return DriveVerdict(*identity, "bindable", f"may be bound: {holds}")
    shown = gravest(found)
    reasons = tuple(refusal.seen for refusal in shown)
    fixes = tuple(dict.fromkeys(refusal.fix for refusal in shown if refusal.fix))
    if all(refusal.cause is Cause.UNKNOWN for refusal in found):
        return DriveVerdict(*identity, "unknown", f"is not cleared: {Cause.UNKNOWN.value}", reasons, fixes)
    cause = next(refusal.cause for refusal in shown if refusal.cause is not Cause.UNKNOWN)
    return DriveVerdict(*identity, "refused", f"may not be bound: {cause.value}", reasons, fixes)


def _nvme_readiness(host: Host, checks: dict[str, Finding], drives: tuple[DriveVerdict, ...]) -> Readiness:
    bound = [drive.address for drive in drives if drive.verdict == "bound"]
    if not bound:
        iommu = "" if checks["iommu_kernel"].status == "pass" else ", and the IOMMU is not on"
        return Readiness("nvme", False, f"no drive is bound{iommu}")
    try:
        if not any(host.exists(str(mark_path(address))) for address in bound):
            return Readiness("nvme", False, f"the binding was cut short: sudo ntbench bind {bound[0]}")
        if not any(pci.iommu_group(host, address) in host.process().has_vfio_groups for address in bound):
            return Readiness("nvme", False, "another user bound the drive; unbind it, and bind it with sudo")
    except UnknownError as error:
        return Readiness("nvme", False, printable(str(error)))
    if lacking := [name for name in ("vfio_modules", "memlock") if checks[name].status == "warn"]:
        return Readiness("nvme", False, f"see {' and '.join(lacking)} above")
    return Readiness("nvme", True, f"for models that were staged on {', '.join(bound)}")


def _staged_readiness(host: Host) -> Readiness:
    with suppress(UnknownError):
        for drive in list_drives(host):
            if any(v.partition and v.partition.kind == "staged" for v in volumes_of(drive, host)):
                return Readiness("staged", True, f"for models that were staged on {drive.address}")
    return Readiness("staged", False, "the kernel shows no drive with staged models")


def diagnose(host: Host) -> Diagnosis:
    found = findings(host)
    checks = {finding.id: finding for finding in found}
    drives: tuple[DriveVerdict, ...] = ()
    with suppress(UnknownError):  # the drive_link check reports this
        drives = tuple(_verdict(drive, host) for drive in list_drives(host))
    stack = (checks[check.id] for check in gpu.STACK_CHECKS)
    lacking = next((finding for finding in stack if finding.status != "pass"), None)
    direct = checks["direct_io"]
    return Diagnosis(
        checks=found,
        ntransformer=ntransformer.requirements(host),
        backends=(
            Readiness("cpu", True),
            Readiness("cuda", lacking is None, f"{lacking.id}: {lacking.seen}" if lacking else ""),
        ),
        sources=(
            Readiness("mmap", True),
            Readiness("direct", direct.status != "fail", "" if direct.status == "pass" else direct.seen),
            _staged_readiness(host),
            _nvme_readiness(host, checks, drives),
        ),
        drives=drives,
    )
