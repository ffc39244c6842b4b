"""What the user asked `compare` for."""

import hashlib
import shlex
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal, Self

from pydantic import TypeAdapter, ValidationError

from ntbench.common.errors import NtbenchError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.common.sizes import GIB, MIB
from ntbench.engine.models import open_model
from ntbench.engine.settings import BackendName
from ntbench.profiles.loader import BUILTIN_NAMES, load_profile, parse_profile
from ntbench.profiles.schema import Profile
from ntbench.reports.result import Result


@dataclass(frozen=True)
class Request:
    """What is left out comes from the profile or from the machine."""

    models: tuple[Path, ...] = ()
    profile: str | None = None  # a built-in name, or a file
    backend: BackendName | None = None
    threads: int | None = None
    vram_bytes: int | None = None
    ram_bytes: int | None = None
    repeats: int | None = None
    layers: int | None = None
    peer: str | None = None

    def command(self) -> str:
        """The command that repeats the run, with files named without their folders."""
        options = {
            "--profile": self.profile and Path(self.profile).name,
            "--backend": self.backend,
            "--threads": self.threads,
            "--vram": self.vram_bytes and _exact_size(self.vram_bytes),
            "--ram": self.ram_bytes and _exact_size(self.ram_bytes),
            "--repeats": self.repeats,
            "--layers": self.layers,
            "--peer": self.peer and "llama.cpp",
        }
        names = [f"./{path.name}" if path.name.startswith("-") else path.name for path in self.models]
        given = [str(word) for option, value in options.items() if value for word in (option, value)]
        return shlex.join(["ntbench", "compare", *names, *given])

    def over(self, earlier: Self) -> Self:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(earlier, **{name: value for name, value in given.items() if value})


@dataclass(frozen=True)
class _Memo:
    version: Literal[1]
    request: Request
    profile_text: str


def _exact_size(size_bytes: int) -> str:
    for unit, suffix in ((GIB, "G"), (MIB, "M")):
        if size_bytes % unit == 0:
            return f"{size_bytes // unit}{suffix}"
    return f"{size_bytes}B"


def _memo_path(result: Result) -> Path:
    run = hashlib.sha256(repr((result.started, [cell.key for cell in result.cells])).encode())
    return cache_folder() / "runs" / f"{run.hexdigest()[:16]}.json"


def remember(request: Request, profile: Profile, result: Result) -> None:
    """A result names no folders, so the paths that `--resume` needs are kept in the user's cache."""
    request = replace(request, models=tuple(path.absolute() for path in request.models))
    if request.profile and request.profile.strip().lower() not in BUILTIN_NAMES:
        request = replace(request, profile=str(Path(request.profile).absolute()))
    if request.peer and "/" in request.peer:
        request = replace(request, peer=str(Path(request.peer).absolute()))
    with suppress(NtbenchError, ValueError):  # without it, `--resume` asks for the arguments again
        write_atomically(_memo_path(result), TypeAdapter(_Memo).dump_json(_Memo(1, request, profile.text)))


def _default_profile(request: Request) -> str:
    mixtures = request.models and all(open_model(path).config.experts for path in request.models)
    return "experts" if mixtures else "quick"


def complete(request: Request, earlier: Result | None) -> tuple[Request, Profile]:
    """The request and its profile. When resuming, what is not given again is as it was."""
    if earlier is None:
        return request, load_profile(request.profile or _default_profile(request))
    try:
        memo = TypeAdapter(_Memo).validate_json(_memo_path(earlier).read_bytes())
    except (OSError, ValidationError):
        memo = _Memo(1, Request(repeats=earlier.profile.repeats), earlier.profile.text)
    if request.profile:
        return request.over(memo.request), load_profile(request.profile)
    path = Path(memo.request.profile or f"{earlier.profile.name}.yaml")
    return request.over(memo.request), parse_profile(memo.profile_text, path)
