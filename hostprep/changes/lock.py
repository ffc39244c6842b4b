"""The lock that lets one command at a time change the host. Only root can take it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ntbench.common.errors import RefusedError

_LOCK = "run/ntbench.lock"
_locks: dict[Path, int] = {}  # `stage` claims several drives under one lock


@contextmanager
def host_lock(root: Path) -> Iterator[int]:
    """Yield the lock's descriptor. Nested calls share it."""
    if root in _locks:
        yield _locks[root]
        return
    try:
        lock = os.open(root / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except PermissionError as error:
        raise RefusedError(
            "This needs root. Nothing was changed.",
            'Run it with sudo. If sudo does not find ntbench, write: sudo "$(which ntbench)" ...',
        ) from error
    except OSError as error:
        cause = f"Cannot create /{_LOCK}: {error.strerror}."
        raise RefusedError(cause, "Run it on the host itself.") from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(
                "Another ntbench command is changing this host. Nothing was changed.",
                "Wait for its end, or answer its question, and try again.",
            ) from None
        _locks[root] = lock
        yield lock
    finally:
        _locks.pop(root, None)
        os.close(lock)
