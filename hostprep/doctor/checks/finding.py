"""A check, and what it found. A finding names no person, host, serial number or home folder."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ntbench.common.text import printable
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host

Status = Literal["pass", "warn", "fail", "unknown"]


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    seen: str
    why: str
    fix: str | None


@dataclass(frozen=True)
class Rating:
    status: Status
    seen: str
    fix: str | None = None
    device: str = ""  # a PCI address, where the check has an outcome for each device


@dataclass(frozen=True)
class Check:
    id: str
    look: Callable[[Host], Rating | Iterable[Rating]]
    why: str

    def run(self, host: Host) -> list[Finding]:
        try:
            result = self.look(host)
            outcomes = [result] if isinstance(result, Rating) else list(result)
        except UnknownError as error:
            needs_root = "Permission denied" in str(error)
            seen = re.sub(r"[0-9a-f]{32}", "*", str(error))  # a boot loader entry is named by the machine id
            outcomes = [Rating("unknown", seen, "sudo ntbench doctor" if needs_root else None)]
        return [
            Finding(
                printable(f"{self.id}:{o.device}".rstrip(":")),
                o.status,
                printable(o.seen),
                self.why,
                o.fix and printable(o.fix),
            )
            for o in outcomes
        ]


def version_of(text: str) -> tuple[int, ...]:
    """The leading numbers: (6, 8, 0) of "6.8.0-45-generic"."""
    if not (match := re.match(r"[0-9]{1,6}(\.[0-9]{1,6})*", text)):
        raise UnknownError(f"{text[:40]!r} is not a version")
    return tuple(map(int, match[0].split(".")))
