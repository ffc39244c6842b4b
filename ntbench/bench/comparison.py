"""A whole comparison, from a request to a saved result and its report."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ntbench.bench import peer
from ntbench.bench.agenda import Agenda, Say, continued, draw_up
from ntbench.bench.request import Request, complete, remember
from ntbench.bench.results import folder, tokens
from ntbench.bench.results.cells import repeats_done
from ntbench.bench.runner import Rig, Runner
from ntbench.bench.telemetry.nvml import open_sensors
from ntbench.bench.testbed import Testbed
from ntbench.bench.workers import jobs
from ntbench.bench.workers.pool import OutOfTimeError, Workers
from ntbench.common.errors import MismatchError, NtbenchError, UnavailableError
from ntbench.common.progress import Progress, silent
from ntbench.engine.planning import find_gpu
from ntbench.profiles.schema import Profile
from ntbench.reports.result import Result
from ntbench.reports.storage import RESULT_NAME, ResultFile, load_result
from ntbench.reports.wording import counted

_RESUMED = "The run was resumed, so not all of its repeats were interleaved."


@dataclass(frozen=True)
class Outcome:
    result: Result
    folder: Path
    interruption: BaseException | None = None  # Ctrl-C or SIGTERM

    def check(self) -> None:
        """Raise if the run did not end well. What it measured is saved either way."""
        if mismatches := self.result.token_check.mismatches:
            raise MismatchError(
                "\n  ".join(["TOKENS DIFFER between cells that must give the same ones:", *mismatches]),
                "Do not publish these speeds. If the drive and the memory are sound, this is a bug.",
            )
        if self.interruption:
            raise self.interruption
        if failed := [cell for cell in self.result.cells if cell.status == "failed"]:
            raise NtbenchError(
                f"{counted(len(failed), 'cell')} failed. {failed[0].name}: {failed[0].reason}",
                "Add --resume to try again what failed.",
            )
        if not any(cell.status == "ok" for cell in self.result.cells):
            raise UnavailableError("No cell was measured.", self.result.cells[0].reason or "")


def compare(
    request: Request,
    output: Path | None = None,
    *,
    resume: bool = False,
    time_limit_s: float | None = None,
    say: Say = lambda message: None,
    progress: Progress = silent,
) -> Outcome:
    """Run a profile's cells, and write result.json and report.html to a folder."""
    began_s = time.perf_counter()
    with ExitStack() as stack:
        earlier = None
        if resume:
            output = stack.enter_context(folder.claim(folder.folder_to_resume(output)))
            earlier = load_result(output)
        request, profile = complete(request, earlier)
        profile = replace(profile, repeats=request.repeats or profile.repeats)
        program = peer.find_program(request.peer) if request.peer else None
        if not (resume and output):
            output = stack.enter_context(folder.claim(output or folder.new_folder(profile.name)))
        workers = stack.enter_context(Workers([jobs.__name__], profile.timeout))
        agenda = draw_up(request, profile, say, progress)
        start = continued(earlier, agenda.blank, output) if earlier else agenda.blank
        gpu = find_gpu() if agenda.machine.backend == "cuda" else None
        sensors = stack.enter_context(open_sensors(gpu.pci_address if gpu else None))
        known = earlier.ceilings if earlier else None
        testbed = Testbed(workers, agenda.works[0].model, agenda.machine, known, progress)
        run = _Run(agenda, profile, start, Rig(workers, testbed, sensors, agenda.scrub, progress), began_s)
        say(run.survey())
        if not resume and (kept := folder.set_aside(output)):
            say(f"The earlier result in {output} is now in {kept}.")
        remember(request, profile, start)
        workers.deadline_s = began_s + (time_limit_s or math.inf)
        outcome = run.measure(output, program)
        _write_report(outcome, progress)
        return outcome


def _write_report(outcome: Outcome, progress: Progress) -> None:
    from ntbench.reports.page import write_report

    progress("Writing the report", 0, 1)
    write_report([outcome.result], outcome.folder / folder.REPORT_NAME)
    progress("Writing the report", 1, 1)


class _Run:
    def __init__(self, agenda: Agenda, profile: Profile, start: Result, rig: Rig, began_s: float) -> None:
        self._agenda = agenda
        self._profile = profile
        self._start = start
        self._rig = rig
        self._began_s = began_s
        self._runner = Runner(agenda.works, start.cells, profile, rig)
        self._notes = start.notes
        self._peers = {row.model.fingerprint: row for row in start.peers}

    def survey(self) -> str:
        """Say what will be run, and for how long. Raises if the request leaves nothing that could."""
        runner = self._runner
        runner.survey()
        runnable = len(self._start.cells) - len(runner.errors)
        if not runnable and (faults := [e for e in runner.errors if not isinstance(e, UnavailableError)]):
            raise faults[0]
        if runner.finished:
            return "No cell is left to run."
        if any(map(repeats_done, self._start.cells)):
            self._notes = tuple(dict.fromkeys((*self._notes, _RESUMED)))
        seconds = runner.remaining_s()
        about = f"{math.ceil(seconds / 10) * 10} s" if seconds < 90 else f"{round(seconds / 60)} min"
        return (
            f"{runnable} of {counted(len(self._start.cells), 'cell')} can run, with "
            f"{counted(self._profile.repeats, 'repeat')} each. Estimated time: about {about}."
        )

    def measure(self, output: Path, peer_program: Path | None) -> Outcome:
        file = ResultFile(output / RESULT_NAME)

        def save(stopped: str | None = None, *, finished: bool = False) -> Result:
            result = self._result(stopped, finished)
            file.save(result)
            return result

        save()
        try:
            self._runner.run(save)
            if peer_program:
                for work in peer.wanted(self._agenda.works, list(self._peers.values())):
                    self._peers[work.model.fingerprint] = peer.measure(
                        peer_program, work, self._profile, self._rig
                    )
                    save()
        except OutOfTimeError:
            return Outcome(save("The time limit was reached"), output)
        except (KeyboardInterrupt, SystemExit) as signal:
            return Outcome(save("The run was interrupted"), output, signal)
        return Outcome(save(finished=True), output)

    def _result(self, stopped: str | None, finished: bool) -> Result:
        start, testbed, cells = self._start, self._rig.testbed, self._runner.cells(stopped)
        return start.model_copy(
            update={
                "elapsed_s": start.elapsed_s + time.perf_counter() - self._began_s,
                "finished": finished,
                "host": start.host.model_copy(update={"drives": testbed.drives(start.host.drives)}),
                "ceilings": testbed.ceilings,
                "cells": cells,
                "notes": self._notes,
                "peers": tuple(self._peers.values()),
                "token_check": tokens.check(cells),
            }
        )
