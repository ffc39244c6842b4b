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
    """What a check's function returns. `Check.run` completes it to a finding."""

    status: Status
    seen: str
    fix: str | None = None
    device: str = ""  # a PCI address, where the check rates each device


@dataclass(frozen=True)
class Check:
    id: str
    look: Callable[[Host], Rating | Iterable[Rating]]
    why: str

    def run(self, host: Host) -> list[Finding]:
        try:
            result = self.look(host)
            ratings = [result] if isinstance(result, Rating) else list(result)
        except UnknownError as error:
            needs_root = "Permission denied" in str(error)
            seen = re.sub(r"[0-9a-f]{32}", "*", str(error))  # a boot loader entry is named by the machine id
            ratings = [Rating("unknown", seen, "sudo ntbench doctor" if needs_root else None)]
        return [self._finding(rating) for rating in ratings]

    def _finding(self, rating: Rating) -> Finding:
        name, fix = f"{self.id}:{rating.device}".rstrip(":"), rating.fix and printable(rating.fix)
        return Finding(printable(name), rating.status, printable(rating.seen), self.why, fix)


def version_of(text: str) -> tuple[int, ...]:
    """The leading numbers: (6, 8, 0) of "6.8.0-45-generic"."""
    if not (match := re.match(r"[0-9]{1,6}(\.[0-9]{1,6})*", text)):
        raise UnknownError(f"{text[:40]!r} is not a version")
    return tuple(map(int, match[0].split(".")))
