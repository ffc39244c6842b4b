"""The folder that a comparison writes to. No two runs share it, and no earlier result is lost."""

import fcntl
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ntbench.common.errors import InputError, NtbenchError, RefusedError
from ntbench.common.files import cache_folder, opened, shortened
from ntbench.reports.storage import RESULT_NAME

REPORT_NAME = "report.html"
DEFAULT_PARENT = Path("ntbench-reports")


def new_folder(profile_name: str) -> Path:
    name = shortened(re.sub(r"[^\w.-]+", "-", profile_name), 60)
    return _unused(DEFAULT_PARENT / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{name}")


def folder_to_resume(given: Path | None) -> Path:
    if given is None:
        if not (results := list(DEFAULT_PARENT.glob(f"*/{RESULT_NAME}"))):
            raise InputError(f"There is no run to resume in {DEFAULT_PARENT}/.", "Name its folder with -o.")
        return max(results, key=lambda path: path.stat().st_mtime).parent
    if not (given / RESULT_NAME).is_file():
        raise InputError(
            f"There is no run to resume: {given} holds no {RESULT_NAME}.", "Leave out --resume to start one."
        )
    return given


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Lock the folder, and this user's turn at the machine. The locks end with the process."""
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written must not stop a run
            stack.enter_context(_lock(cache_folder() / "runs", "Another `ntbench compare` is running"))
        made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
        try:
            stack.enter_context(_lock(folder, f"Another `ntbench compare` is writing to {folder}"))
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"Cannot write to {folder}: {cause}.", "Name another folder with -o.") from error
        if not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write to {folder}: it is read-only.", "Name another folder with -o.")
        try:
            yield folder
        finally:
            with suppress(OSError):  # a run that never began leaves no empty folder behind
                for path in made:
                    path.rmdir()


@contextmanager
def _lock(folder: Path, taken: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(
                f"{taken}, and two at once would spoil both.", "Wait for it to end, or stop it."
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def set_aside(folder: Path) -> Path | None:
    """Move an earlier result and its report into a folder of their own, and return that."""
    earlier = [path for path in (folder / RESULT_NAME, folder / REPORT_NAME) if os.path.lexists(path)]
    if not earlier:
        return None
    try:
        written = time.localtime(earlier[0].lstat().st_mtime)
        kept = _unused(folder / time.strftime("earlier-%Y-%m-%d-%H%M%S", written))
        kept.mkdir()
        for path in earlier:
            path.rename(kept / path.name)
    except OSError as error:
        raise NtbenchError(
            f"Cannot move the earlier result in {folder} aside: {error.strerror}.",
            "Name another folder with -o.",
        ) from error
    return kept


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))
