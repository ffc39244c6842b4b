"""The suite that reads staged and bound drives back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.progress import Progress
from ntbench.engine.selftest.checks import Check, Verdict, Wanted
from ntbench.engine.sources.inventory import survey_drives
from ntbench.engine.staging import verify_models


@contextmanager
def drives(wanted: Wanted, progress: Progress) -> Iterator[list[Check]]:
    yield [Check("staged drives", partial(_read_back, progress))]


def _read_back(progress: Progress) -> Verdict:
    with survey_drives({}) as survey:
        if not survey.models() and not survey.problems:
            return Verdict("skip", "no drive holds a staged model")
        whole = verify_models(survey, None, lambda: nullcontext(progress))
        seen = [f"{staged.staging.title} on {staged.location} is whole." for staged in whole]
    try:
        survey.raise_problems()
    except NtbenchError as error:
        # A drive that this user may not open, or that another run holds, has not failed.
        unread = all(isinstance(problem, UnavailableError) for problem in survey.problems)
        return Verdict("warn" if unread else "fail", "\n".join([error.cause, *seen]), error.fix)
    return Verdict("pass", "\n".join(seen))
