"""What a check is, and how it ends."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ntbench.common.progress import Progress

Status = Literal["pass", "warn", "fail", "skip"]


class Verdict(NamedTuple):
    status: Status
    seen: str
    fix: str | None = None


class Check(NamedTuple):
    name: str
    run: Callable[[], Verdict]


Wanted = Callable[[str], bool]
"""Whether the check of this name will be run."""

Suite = Callable[[Wanted, Progress], AbstractContextManager[Sequence[Check]]]
"""Takes hold of what some checks share, such as the GPU, and yields them."""


@dataclass(frozen=True)
class Outcome:
    suite: str
    name: str
    status: Status
    seen: str
    fix: str | None = None
