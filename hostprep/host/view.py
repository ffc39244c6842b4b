"""One read-only view of the host, live or from a snapshot. Checks and guards are pure functions of it."""

import errno
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, cast

from ntbench.common.files import opened
from ntbench.hostprep.host.facts import Contents, DirectRead, Nvidia, Opener, Process, Software, UnknownError
from ntbench.hostprep.host.probes import contents, direct_io, grub, nvidia, process, software

# Each question that a host answers, and the type of its answer.
QUESTIONS: dict[str, Any] = {
    "file": str | None,
    "folder": tuple[str, ...],
    "target": str | None,
    "efi_variable": str | None,
    "process": Process,
    "openers": tuple[Opener, ...],
    "busy": bool,
    "contents": Contents,
    "nvidia": Nvidia,
    "software": Software,
    "direct_read": DirectRead,
    "grub_arguments": str,
}
_HANG_S = 60


class Host(ABC):
    """Every method raises UnknownError when the host cannot tell. An absent file is not such a case."""

    @abstractmethod
    def answer(self, question: str, subject: str = "") -> object: ...

    def read(self, path: str) -> str | None:
        return cast(str | None, self.answer("file", path))

    def folder(self, path: str) -> tuple[str, ...]:
        return cast(tuple[str, ...], self.answer("folder", path))

    def target(self, path: str) -> str | None:
        """The path with its links followed, or None if nothing is there."""
        return cast(str | None, self.answer("target", path))

    def efi_variable(self, name: str) -> str | None:
        """The value without its NUL bytes, which leaves UTF-16 text readable."""
        return cast(str | None, self.answer("efi_variable", name))

    def process(self) -> Process:
        return cast(Process, self.answer("process"))

    def openers(self) -> tuple[Opener, ...]:
        return cast(tuple[Opener, ...], self.answer("openers"))

    def busy(self, device: str) -> bool:
        """Whether the block device, or a partition of it, is held exclusively."""
        return cast(bool, self.answer("busy", device))

    def contents(self, device: str) -> Contents:
        return cast(Contents, self.answer("contents", device))

    def nvidia(self) -> Nvidia:
        return cast(Nvidia, self.answer("nvidia"))

    def software(self) -> Software:
        return cast(Software, self.answer("software"))

    def direct_read(self) -> DirectRead:
        return cast(DirectRead, self.answer("direct_read"))

    def grub_arguments(self) -> str:
        return cast(str, self.answer("grub_arguments"))

    def exists(self, path: str) -> bool:
        return self.target(path) is not None

    def target_name(self, path: str) -> str | None:
        target = self.target(path)
        return target and target.rpartition("/")[2]

    def hint(self, path: str) -> str:
        """A file's stripped text, or "" if it cannot be read. Use `require` if that must be an error."""
        try:
            return (self.read(path) or "").strip()
        except UnknownError:
            return ""

    def require(self, path: str) -> str:
        if (text := self.read(path)) is None:
            raise UnknownError(f"{path} is missing")
        return text.strip()

    def number(self, path: str) -> int:
        if not ((text := self.require(path)).isdecimal() and len(text) < 20):
            raise UnknownError(f"{path} holds no number")
        return int(text)


def _with_timeout(probe: Callable[[], object]) -> object:
    """A dead network mount, a failing drive or a hung GPU driver would block the caller for ever."""
    future = Future[object]()

    def work() -> None:
        try:
            future.set_result(probe())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # an executor's thread would be joined at exit
    if not wait([future], _HANG_S).done:
        raise TimeoutError(errno.ETIMEDOUT, f"no answer within {_HANG_S} s")
    return future.result()


class LiveHost(Host):
    """This machine, or a fixture tree under `root`.

    Answers are cached, so make a new instance to see a change.
    """

    def __init__(self, root: Path = Path("/"), models: Path | None = None) -> None:
        self.root = root
        self.answers: dict[tuple[str, str], object] = {}
        self._models = models

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def answer(self, question: str, subject: str = "") -> object:
        if (question, subject) not in self.answers:
            try:
                answer = self._ask(question, subject)
            except UnknownError as error:
                answer = error
            except OSError as error:
                reason = error.strerror or error
                answer = UnknownError(f"{subject or question.replace('_', ' ')} cannot be read: {reason}")
            self.answers[question, subject] = answer
        if isinstance(answer := self.answers[question, subject], UnknownError):
            raise answer
        return answer

    def _ask(self, question: str, subject: str) -> object:
        path = self.path(subject)
        try:
            match question:
                case "file":
                    return path.read_bytes().decode(errors="surrogateescape")
                case "folder":
                    return tuple(sorted(os.listdir(path)))  # noqa: PTH208
                case "target":
                    return self._follow(path)
                case "efi_variable":
                    for file in self.path("/sys/firmware/efi/efivars").glob(f"{subject}-*"):
                        return file.read_bytes()[4:].replace(b"\0", b"").decode("latin-1")
                    return None
        except (FileNotFoundError, NotADirectoryError):
            return () if question == "folder" else None
        probes: dict[str, Callable[[], object]] = {
            "process": partial(process.describe, self.root),
            "openers": partial(process.openers, self.root),
            "busy": partial(contents.busy, path),
            "contents": partial(contents.examine, path),
            "nvidia": nvidia.describe,
            "software": software.describe,
            "direct_read": partial(direct_io.try_read, self._models),
            "grub_arguments": partial(grub.arguments, self.root),
        }
        return _with_timeout(probes[question])

    def _follow(self, path: Path) -> str:
        # One open is far cheaper than resolving each component, and O_PATH wakes no device.
        with opened(path, os.O_PATH) as descriptor:
            target = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
        return target.removeprefix(str(self.root).rstrip("/")) or "/"
