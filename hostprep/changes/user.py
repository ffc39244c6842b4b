"""The unprivileged user who is given access to a bound drive."""

import os
import pwd
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class User:
    uid: int
    name: str


def plain_user() -> User | None:
    """The current user or, for root, the caller of sudo, pkexec or doas. None for a root login."""
    uid = os.environ.get("SUDO_UID") or os.environ.get("PKEXEC_UID") or "0"
    with suppress(KeyError, ValueError, OverflowError):
        if not os.getuid() and (name := os.environ.get("DOAS_USER")):
            entry = pwd.getpwnam(name)
        else:
            entry = pwd.getpwuid(os.getuid() or int(uid))
        return User(entry.pw_uid, entry.pw_name) if entry.pw_uid else None
    return None
