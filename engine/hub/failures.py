"""Turns the errors of huggingface_hub into messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import constants, errors

from ntbench.common.errors import InputError, UnavailableError

PROBE_TIMEOUT_S = min(constants.HF_HUB_ETAG_TIMEOUT, 60)  # 10, unless the user has a slow mirror


@contextmanager
def explained(repository: str, unknown: str, advice: str) -> Iterator[None]:
    """`unknown` is the cause if the hub has no such thing, and `advice` the next step if it fails."""
    try:
        yield
    except errors.GatedRepoError as error:
        fix = "Accept its licence on the hub, and sign in with `hf auth login`."
        raise InputError(f"{repository} is a gated model.", fix) from error
    except Exception as error:  # the hub's HTTP and Xet libraries differ by version, as do their errors
        absent = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        if absent or status_of(error) == HTTPStatus.NOT_FOUND:
            fix = "Check the spelling. For a private model, sign in with `hf auth login`."
            raise InputError(unknown, fix) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        cause = f"Cannot fetch {repository} from the Hugging Face hub: {reason}."
        raise UnavailableError(cause, advice) from error


def damaged_download(repository: str, file: str) -> UnavailableError:
    return UnavailableError(
        f"The download of {file} from {repository} is damaged: its SHA-256 is not the hub's.",
        "Check your connection and proxy, and try again.",
    )


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. A mirror's plain 404 comes wrapped as a failure to connect."""
    while error and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
