"""A run as it goes: it works through one agenda after another, and saves the result after every step."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from ntbench.bench import peer
from ntbench.bench.agenda import Agenda, Say
from ntbench.bench.request import Request
from ntbench.bench.results import tokens
from ntbench.bench.results.cells import repeats_done
from ntbench.bench.results.scores import score_products
from ntbench.bench.runner import Rig, Runner
from ntbench.bench.workers.pool import OutOfTimeError
from ntbench.bench.workloads import WORKLOADS, FrozenModel, cell_name
from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.profiles.schema import Profile
from ntbench.reports.result import DriveHistory, Result
from ntbench.reports.storage import ResultFile
from ntbench.reports.wording import counted

_RESUMED = "The run was resumed, so not all of its repeats were interleaved."
_MOST_RETAKES = 2  # for each cell of a score that may be valid
_RETAKEN = "Repeats that other work on the machine had disturbed were measured again."


class Run:
    def __init__(
        self, request: Request, profile: Profile, start: Result, agenda: Agenda, rig: Rig, began_s: float
    ) -> None:
        self._profile = profile
        self._workload = WORKLOADS[profile.workload] if profile.workload else None
        self._alterations = request.alterations(self._workload) if self._workload else []
        self._start = start
        self._rig = rig
        self._began_s = began_s
        self._cells = {cell.name: cell for cell in start.cells}
        self._notes = dict.fromkeys(start.notes)
        self._peers = {row.model.fingerprint: row for row in start.peers}
        self._take_up(agenda)

    def has_measured(self, model: FrozenModel) -> bool:
        """Whether a resumed run has no need to write it again."""
        assert self._workload
        names = (
            cell_name(score.label, trial)
            for score in self._start.scores
            for trial in self._workload.trials
            if trial.model == model
        )
        done = [repeats_done(self._cells[name]) if name in self._cells else 0 for name in names]
        return min(done, default=0) >= self._profile.repeats

    def survey(self) -> str:
        """Say what will be run, and for how long. Raises if the request leaves nothing that could."""
        runner, works = self._runner, self._agenda.works
        runner.survey()
        runnable = len(works) - len(runner.errors)
        if not runnable and (faults := [e for e in runner.errors if not isinstance(e, UnavailableError)]):
            raise faults[0]
        stage = ""
        if self._workload and len(models := self._workload.models) > 1 and (trial := works[0].task.trial):
            stage = f"Model {models.index(trial.model) + 1} of {len(models)}, {trial.name}. "
        if runner.finished:
            return f"{stage}No test is left to run."
        if any(map(repeats_done, runner.cells())):
            self._notes[_RESUMED] = None
        seconds = runner.remaining_s()
        about = f"{math.ceil(seconds / 10) * 10} s" if seconds < 90 else f"{round(seconds / 60)} min"
        return (
            f"{stage}{runnable} of {counted(len(works), 'test')} can run, with "
            f"{counted(self._profile.repeats, 'repeat')} each. Estimated time: about {about}."
        )

    def measure(
        self, file: ResultFile, later: Iterable[Agenda], peer_program: Path | None, say: Say
    ) -> tuple[Result, BaseException | None]:
        """Returns the result as it was last saved, and what ended the run early, unless time did."""

        def save(stopped: str | None = None, *, finished: bool = False) -> Result:
            result = self._result(stopped, finished)
            file.save(result)
            return result

        def work_through() -> None:
            save()
            self._runner.run(save)
            if peer_program:
                for work in peer.wanted(self._agenda.works, list(self._peers.values())):
                    row = peer.measure(peer_program, work, self._profile, self._rig)
                    self._peers[work.model.fingerprint] = row
                    save()
            save()

        try:
            work_through()
            for agenda in later:
                self._take_up(agenda)
                say(self.survey())
                work_through()
        except OutOfTimeError:
            return save("The time limit was reached"), None
        except (KeyboardInterrupt, SystemExit) as signal:
            return save("The run was interrupted"), signal
        except NtbenchError as error:
            return save("An error ended the run"), error
        return save(finished=True), None

    def _take_up(self, agenda: Agenda) -> None:
        """Cells go on from the repeats that they have."""
        cells = [
            old if (old := self._cells.get(new.name)) and old.key == new.key and repeats_done(old) else new
            for new in agenda.blank.cells
        ]
        self._notes |= dict.fromkeys(agenda.blank.notes)
        retakes = _MOST_RETAKES if self._workload and not self._alterations else 0
        self._agenda, self._runner = agenda, Runner(agenda.works, cells, self._profile, self._rig, retakes)

    def _result(self, stopped: str | None, finished: bool) -> Result:
        start, testbed = self._start, self._rig.testbed
        self._cells |= {cell.name: cell for cell in self._runner.cells(stopped)}
        if self._runner.retakes:
            self._notes[_RETAKEN] = None
        cells = tuple(self._cells.values())
        histories = self._rig.histories.items()
        result = start.model_copy(
            update={
                "elapsed_s": start.elapsed_s + time.perf_counter() - self._began_s,
                "finished": finished,
                "host": start.host.model_copy(update={"drives": testbed.drives(start.host.drives)}),
                "ceilings": testbed.ceilings,
                "cells": cells,
                "drive_history": tuple(DriveHistory(product=p, readings=series) for p, series in histories),
                "notes": tuple(self._notes),
                "peers": tuple(self._peers.values()),
                "token_check": tokens.check(cells),
            }
        )
        if not self._workload:
            return result
        return result.model_copy(update={"scores": score_products(self._workload, result, self._alterations)})
