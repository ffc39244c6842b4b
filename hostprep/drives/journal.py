"""The journal of each bound drive. It is kept in /run, so a reboot clears it along with the binding."""

import re
from dataclasses import dataclass

from ntbench.common.errors import InputError
from ntbench.hostprep import records
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host

FOLDER = "/run/ntbench"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Binding:
    """Written before `bind` changes anything, and removed once everything is restored."""

    address: str
    model: str
    serial: str
    size_bytes: int
    names: tuple[str, ...]  # the drive's paths under /dev, which vanish when it is bound
    iommu_group: str
    earlier_driver: str
    earlier_override: str
    user_id: int | None  # who gets the group's device node
    # From version 2 on. None: the kernel has no such setting, or `bind` did not record it.
    earlier_power_control: str | None = None
    earlier_d3cold_allowed: str | None = None


def path_of(address: str) -> str:
    return f"{FOLDER}/bind-{address}.json"


def group_flag(iommu_group: str) -> str:
    """While this file exists, the udev rule from `setup` hands the group to the plain user."""
    return f"{FOLDER}/vfio-group-{iommu_group}"


def read_binding(host: Host, address: str) -> Binding | None:
    if (text := host.read(path_of(address))) is None:
        return None
    try:
        binding = records.parse(
            Binding, text, version=FORMAT_VERSION, what=f"journal {path_of(address)}",
            fix="A reboot gives every bound drive back to the kernel.",
        )  # fmt: skip
    except InputError as error:
        raise UnknownError(f"{error.cause} {error.fix}".rstrip(".")) from error
    if binding.address != address or not re.fullmatch(r"[0-9]+", binding.iommu_group):
        raise UnknownError(f"the journal {path_of(address)} describes another device")
    return binding
