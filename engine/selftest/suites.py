"""Chooses the suites for this machine, and runs them."""

from functools import partial

from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.progress import Progress, silent
from ntbench.engine.backends.cpu.kernels import instruction_set
from ntbench.engine.models import Model
from ntbench.engine.planning import resolve
from ntbench.engine.selftest.checks import Outcome, Suite
from ntbench.engine.selftest.drives import drives
from ntbench.engine.selftest.kernels import cpu_kernels, gpu_kernels
from ntbench.engine.selftest.runner import run_suite
from ntbench.engine.selftest.transfers import transfers
from ntbench.engine.settings import BackendName, Settings

_GPU = "CUDA kernels"


def run_selftest(
    model: Model | None = None,
    backend: BackendName | None = None,
    only: str = "",
    progress: Progress = silent,
) -> list[Outcome]:
    """Run the checks whose names contain `only`. A model adds its attention, and a file to read."""
    outcomes = []
    try:
        backend = resolve(Settings(backend)).backend
    except NtbenchError as error:
        if backend:
            raise
        outcomes.append(
            Outcome(_GPU, _GPU, "fail", error.cause, error.fix)
        )  # the rest is still worth knowing
    else:
        if backend == "cpu" and not only:
            outcomes.append(
                Outcome(_GPU, _GPU, "skip", "the back end is the CPU, so nothing is pinned either")
            )
    attentions = model.workload(1, 1).attentions if model else ()
    suites: dict[str, Suite] = {
        **({_GPU: partial(gpu_kernels, attentions)} if backend == "cuda" else {}),
        f"CPU kernels ({instruction_set()})": partial(cpu_kernels, attentions),
        "Transfers": partial(transfers, model, backend or "cpu"),
        "Drives": drives,
    }
    for title, suite in suites.items():
        outcomes += run_suite(title, suite, lambda name: only.casefold() in name.casefold(), progress)
    if not outcomes:
        raise InputError(
            f"No check has {only!r} in its name.", "`ntbench selftest --verbose` shows the names."
        )
    return outcomes
