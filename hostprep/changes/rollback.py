"""Reports a failed change to the user, and rolls it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ntbench.common.errors import NtbenchError
from ntbench.hostprep.host.facts import UnknownError


@contextmanager
def explained(subject: str, fix: str, if_unknown: type[NtbenchError]) -> Iterator[None]:
    """Turn low-level errors into messages. `subject` is named when the error names no file."""
    try:
        yield
    except OSError as error:
        raise NtbenchError(f"Cannot change {error.filename or subject}: {error.strerror}.", fix) from error
    except UnknownError as error:
        raise if_unknown(f"Cannot go on: {error}.", fix) from error


@contextmanager
def rollback_on_failure(what: str, roll_back: Callable[[], str], fix: str) -> Iterator[None]:
    """Ctrl-C rolls back too. `roll_back` returns a message for the user; if it fails, they get `fix`."""
    try:
        yield
    except BaseException as failure:
        cause = str(failure).strip() if isinstance(failure, NtbenchError) else f"The {what} was interrupted."
        try:
            outcome = roll_back()
        except NtbenchError as error:
            raise NtbenchError(f"{cause}\nThe rollback failed too: {error.cause}", fix) from failure
        if isinstance(failure, NtbenchError):
            raise NtbenchError(cause, outcome) from failure
        raise
