"""Which kernel arguments the IOMMU needs, and how to change them in a file and leave the rest alone."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ntbench.hostprep.host.cmdline import ARGUMENT, running_arguments, split_arguments
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.pci import has_iommu
from ntbench.hostprep.host.view import Host

Syntax = Literal["cmdline", "entry", "kernelstub"]

_LINES = {
    "cmdline": re.compile(r"(?m)^[ \t]*([^#\s][^\r\n]*)"),
    "entry": re.compile(r"(?m)^[ \t]*options[ \t]+([^\r\n]*)"),
}
# The values that turn off the IOMMU, or the interrupt remapping that VFIO insists on.
_BLOCKING = {"iommu": {"off", "soft"}, "intel_iommu": {"off"}, "amd_iommu": {"off"}, "intremap": {"off"}}
_MODES = {"iommu": {"pt", "nopt", "force"}, "iommu.passthrough": {"0", "1"}, "iommu.strict": {"0", "1"}}


def _parts(argument: str) -> tuple[str, list[str]]:
    name, _, values = argument.replace('"', "").partition("=")
    return name.replace("-", "_"), values.split(",")


def _sets(argument: str, wanted: dict[str, set[str]]) -> bool:
    name, values = _parts(argument)
    return bool(wanted.get(name, set()) & set(values))


def concerns_iommu(argument: str) -> bool:
    return bool(re.match(r"(\w+_)?iommu|(no)?intremap|vfio", _parts(argument)[0]))


def blockers(arguments: Sequence[str]) -> list[str]:
    return [argument for argument in arguments if argument == "nointremap" or _sets(argument, _BLOCKING)]


def _without_blocking_values(argument: str) -> str | None:
    name, values = _parts(argument)
    others = [value for value in values if value and value not in _BLOCKING.get(name, ())]
    return f"{name}={','.join(others)}" if others else None


@dataclass(frozen=True)
class ArgumentChange:
    add: tuple[str, ...] = ()
    remove: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.add or self.remove)

    def __str__(self) -> str:
        verbs = (("add", self.add), ("remove", self.remove))
        return " and ".join(f"{verb} `{' '.join(arguments)}`" for verb, arguments in verbs if arguments)

    def inverse(self) -> "ArgumentChange":
        return ArgumentChange(add=self.remove, remove=self.add)


def firmware_vendor(host: Host) -> str | None:
    """The firmware announces an IOMMU with an ACPI table."""
    tables = host.folder("/sys/firmware/acpi/tables")
    return "Intel" if "DMAR" in tables else "AMD" if "IVRS" in tables else None


def _needs_intel_switch(host: Host) -> bool:
    vendor = firmware_vendor(host)
    is_intel = vendor == "Intel" or (vendor is None and "GenuineIntel" in host.hint("/proc/cpuinfo"))
    asked = any(_sets(argument, {"intel_iommu": {"on"}}) for argument in running_arguments(host))
    on_by_default = has_iommu(host) and not asked
    return is_intel and not on_by_default


def needed_change(host: Host, configured: Sequence[str]) -> ArgumentChange:
    """The smallest change that turns the IOMMU on at the next boot."""
    remove = blockers(configured)
    add = [kept for argument in remove if (kept := _without_blocking_values(argument))]
    if _needs_intel_switch(host) and not any(_sets(a, {"intel_iommu": {"on"}}) for a in (*configured, *add)):
        add.append("intel_iommu=on")
    # Pass-through keeps the DMA of all other devices untranslated, as it is without an IOMMU.
    if (add or remove) and not any(_sets(argument, _MODES) for argument in (*configured, *add)):
        add.append("iommu=pt")
    add = [argument for argument in add if argument not in configured]
    return ArgumentChange(tuple(dict.fromkeys(add)), tuple(dict.fromkeys(remove)))


def _load_kernelstub(text: str) -> tuple[object, list[str]]:
    """kernelstub's configuration, and the list of kernel options inside it."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnknownError(f"kernelstub's configuration is not JSON: {error}") from error
    user = document.get("user") if isinstance(document, dict) else None
    options = user.get("kernel_options") if isinstance(user, dict) else None
    if not isinstance(options, list) or not all(isinstance(option, str) for option in options):
        raise UnknownError("kernelstub's configuration has no list of kernel options")
    return document, options


def arguments_in(text: str, syntax: Syntax) -> list[str]:
    lines = _load_kernelstub(text)[1] if syntax == "kernelstub" else _LINES[syntax].findall(text)
    return split_arguments(" ".join(lines))


def _edit_line(line: str, change: ArgumentChange) -> str:
    end = next((word.start() for word in ARGUMENT.finditer(line) if word[0] == "--"), len(line))
    body = line[:end].rstrip()
    spaced = re.findall(rf"\s*{ARGUMENT.pattern}", body)
    kept = "".join(word for word in spaced if word.strip() not in change.remove)
    return " ".join([kept, *change.add]).strip() + line[len(body) :]


def rewrite(text: str, syntax: Syntax, change: ArgumentChange) -> str:
    present = arguments_in(text, syntax)
    change = ArgumentChange(tuple(a for a in change.add if a not in present), change.remove)
    if syntax == "kernelstub":
        document, options = _load_kernelstub(text)
        options[:] = ARGUMENT.findall(_edit_line(" ".join(options), change))
        return json.dumps(document, indent=2)  # as kernelstub itself saves it
    for number, line in reversed(list(enumerate(_LINES[syntax].finditer(text)))):
        edited = _edit_line(line[1], ArgumentChange(remove=change.remove) if number else change)
        text = text[: line.start(1)] + edited + text[line.end(1) :]
    return text
