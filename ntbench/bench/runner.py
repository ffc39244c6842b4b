"""Runs the cells' repeats in interleaved rounds, and hands over the cells after every step."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ntbench.bench import scoring
from ntbench.bench.matrix import estimate
from ntbench.bench.matrix.work import Work
from ntbench.bench.privacy import Scrubber
from ntbench.bench.results import cautions, history, tokens
from ntbench.bench.results.cells import repeats_done, updated, with_repeat
from ntbench.bench.telemetry.nvml import GpuSensors
from ntbench.bench.telemetry.sensors import Recorder
from ntbench.bench.testbed import Route, Testbed
from ntbench.bench.workers import jobs
from ntbench.bench.workers.pool import OutOfTimeError, Workers
from ntbench.bench.workers.repeat import ModelFile, Repeat
from ntbench.bench.workloads import WORKLOADS
from ntbench.common.errors import InputError, NtbenchError, UnavailableError
from ntbench.common.progress import Progress
from ntbench.engine.models import Sublayer
from ntbench.engine.settings import STAGED_SOURCES, Skip
from ntbench.profiles.schema import Profile
from ntbench.reports.result import Cell, QualityRecord, Telemetry
from ntbench.reports.storage import MAX_VALUES

_SERIES_VALUES = MAX_VALUES * 2 // 3  # so that the largest matrix still gives a result that can be read
_SAMPLE_TOKENS = 32
_SAMPLE_LIMIT_S = 30.0


@dataclass
class Slot:
    """A cell and the state of its work."""

    work: Work
    cell: Cell
    wanted: int  # repeats
    route: Route | None = None
    pace: estimate.Pace | None = None
    error: NtbenchError | None = None
    reads_the_drive: bool = False
    retakes: int = 0
    repeat_s: float = 0.0  # an estimate, until a repeat has been timed
    presented: tuple[Cell, str | None, Cell] | None = None  # from that cell and that reason to stop

    def stop(self, error: NtbenchError, *, failed: bool) -> None:
        self.error = error
        self.cell = updated(self.cell, status="failed" if failed else "not_run")


@dataclass(frozen=True)
class Rig:
    workers: Workers
    testbed: Testbed
    sensors: GpuSensors | None
    scrub: Scrubber
    progress: Progress
    histories: dict[str, Telemetry]  # of each product's drive


class Runner:
    def __init__(
        self, works: Sequence[Work], cells: Sequence[Cell], profile: Profile, rig: Rig, most_retakes: int
    ) -> None:
        """A cell may discard `most_retakes` disturbed repeats, and take them again."""
        self._most_retakes = most_retakes
        self._profile = profile
        self._rig = rig
        self._slots = [
            Slot(work, _reopened(cell), profile.repeats) for work, cell in zip(works, cells, strict=True)
        ]
        self._skipped: dict[Hashable, frozenset[Sublayer]] = {}

    @property
    def errors(self) -> list[NtbenchError]:
        return [slot.error for slot in self._slots if slot.error]

    @property
    def retakes(self) -> int:
        return sum(slot.retakes for slot in self._slots)

    @property
    def finished(self) -> bool:
        return not any(map(self._repeats_left, self._slots)) and not self._unscored()

    def cells(self, stopped: str | None = None) -> tuple[Cell, ...]:
        """`stopped` says why no more will be run. Until then only a cell with all its repeats is "ok"."""
        cells = []
        for slot in self._slots:
            # A cell that has not changed stays the same object, so that saving need not lay it out again.
            if not slot.presented or slot.presented[0] is not slot.cell or slot.presented[1] != stopped:
                slot.presented = slot.cell, stopped, self._presented(slot, stopped)
            cells.append(slot.presented[2])
        return tuple(cells)

    def survey(self) -> None:
        """Find each cell's drive, ceilings and plan, and rule out the cells that cannot run."""
        for slot in filter(self._repeats_left, self._slots):
            try:
                slot.route = self._rig.testbed.route(slot.work)
                plan = slot.work.plan(slot.route.bandwidths)
                if slot.cell.source in STAGED_SOURCES and not plan.reads_the_drive:
                    raise UnavailableError("The model fits in memory, so this cell would not read the drive.")
            except NtbenchError as error:
                slot.stop(error, failed=not isinstance(error, UnavailableError | InputError))
                continue
            slot.pace = estimate.Pace.of(slot.work, plan, slot.route.bandwidths)
            slot.repeat_s = slot.pace.repeat_s(slot.work)
            slot.reads_the_drive = plan.reads_the_drive

    def remaining_s(self) -> float:
        repeats_s = sum(slot.repeat_s * self._repeats_left(slot) for slot in self._slots)
        unscored = {
            slot.work.loss: slot.pace.scoring_s()
            for slot in self._unscored()
            if slot.pace and not slot.cell.model.synthetic
        }
        uncalibrated = {
            slot.work.loss: slot.pace.calibration_s(slot.work)
            for slot in self._slots
            if slot.pace and slot.cell.skip and not slot.error and slot.work.loss not in self._skipped
        }
        return repeats_s + sum(unscored.values()) + sum(uncalibrated.values())

    def run(self, save: Callable[[], object]) -> None:
        """Every other round runs backwards, so that a machine that warms up favours no cell."""
        began_s = time.perf_counter()
        for turn in range(self._profile.repeats):
            for slot in self._slots[:: -1 if turn % 2 else 1]:
                while self._repeats_left(slot) and repeats_done(slot.cell) <= turn and self._has_time(slot):
                    elapsed_s = time.perf_counter() - began_s
                    self._rig.progress("All tests", elapsed_s, elapsed_s + self.remaining_s())
                    self._repeat(slot, turn)
                    save()
            self._spare_needless_rounds(turn + 1)
            if turn == 0:  # so that a run that is cut short shows no speed without its price
                self._score(save)
        self._rig.progress("All tests", 1, 1)
        if any(map(self._repeats_left, self._slots)):
            raise OutOfTimeError

    def _spare_needless_rounds(self, rounds: int) -> None:
        """A scored product gets no more rounds once it is out of time, or a cache is found to serve it."""
        if not self._profile.workload:
            return
        workload = WORKLOADS[self._profile.workload]
        for slot in self._slots:
            own = [other for other in self._slots if other.cell.product == slot.cell.product]
            late = (rounds + 1) * sum(other.repeat_s for other in own) > workload.patience_s
            kinds = cautions.kinds(*(other.cell for other in own))
            if (late and rounds >= workload.fewest_rounds) or kinds.intersection(cautions.CACHED):
                slot.wanted, slot.presented = min(slot.wanted, rounds), None

    def _has_time(self, slot: Slot) -> bool:
        """A first repeat is always tried, since its time is only an estimate."""
        ends_s = time.perf_counter() + (slot.repeat_s if repeats_done(slot.cell) else 0)
        return ends_s < self._rig.workers.deadline_s

    def _repeats_left(self, slot: Slot) -> int:
        return 0 if slot.error else max(0, slot.wanted - repeats_done(slot.cell))

    def _repeat(self, slot: Slot, turn: int) -> None:
        assert slot.route
        label = f"{slot.cell.name}, repeat {repeats_done(slot.cell) + 1} of {slot.wanted}"
        recorder = Recorder(self._rig.sensors, slot.route.drives, slot.route.thermometers)
        try:
            job = self._job(slot, slot.route)
            ceiling = (
                self._rig.testbed.drive_ceiling(slot.work, slot.route, turn) if slot.reads_the_drive else None
            )
            began_s = time.perf_counter()
            sample = self._rig.workers.run(job, _labelled(self._rig.progress, label), recorder)
        except NtbenchError as error:
            # A source that this machine lacks is no failure, unless it worked a moment ago.
            slot.stop(error, failed=repeats_done(slot.cell) > 0 or not isinstance(error, UnavailableError))
            return
        finally:
            self._rig.progress(label, 1, 1)
        slot.repeat_s = time.perf_counter() - began_s
        room = _SERIES_VALUES // len(self._slots)
        cell = with_repeat(slot.cell, slot.work.model, job, sample, recorder, room, ceiling)
        if cell.product and cell.telemetry and cell.telemetry is not slot.cell.telemetry:
            histories = self._rig.histories
            histories[cell.product] = history.extended(
                histories.get(cell.product, Telemetry()), cell.telemetry
            )
        new = cautions.kinds(cell) - cautions.kinds(slot.cell)
        could_count = slot.retakes < self._most_retakes and new.isdisjoint(cautions.CACHED)
        if could_count and new.intersection(cautions.DISTURBED):
            slot.retakes += 1
        else:
            slot.cell = cell

    def _job(self, slot: Slot, route: Route) -> Repeat:
        work, first, trial = slot.work, not repeats_done(slot.cell), slot.work.task.trial
        return Repeat(
            model=ModelFile.of(work.model),
            settings=replace(work.skipping(self._skipped_by(work)), draft=work.task.point.draft),
            bandwidths=route.bandwidths,
            prompt_ids=work.prompt_ids,
            tokens=work.tokens,
            seconds=estimate.decode_limit_s(work),
            least_tokens=self._compared_tokens(slot) if first else 0,
            with_timeline=first,
            warming_ids=work.warming_ids,
            times_load=bool(trial and trial.times_load),
            times_compute=bool(trial and trial.times_compute and work.settings.backend == "cpu"),
        )

    def _compared_tokens(self, slot: Slot) -> int:
        family = [other for other in self._slots if tokens.family(other.cell) == tokens.family(slot.cell)]
        if settled := max(len(other.cell.token_ids) for other in family):
            return settled
        return estimate.compared_tokens(max(other.pace.pass_s for other in family if other.pace), slot.work)

    def _skipped_by(self, work: Work) -> frozenset[Sublayer]:
        point = work.task.point
        if point.skip and work.loss not in self._skipped:
            skip = Skip(fraction=point.skip, method=point.skip_method)
            job = partial(jobs.skipped_sublayers, ModelFile.of(work.model), work.untimed_settings, skip)
            self._skipped[work.loss] = self._rig.workers.run(job, self._rig.progress)
        return self._skipped.get(work.loss, frozenset())

    def _scored(self) -> list[list[list[Work]]]:
        return scoring.to_score([slot.work for slot in self._slots if slot.error is None])

    def _unscored(self) -> list[Slot]:
        names = {work.task.name for groups in self._scored() for group in groups for work in group}
        return [slot for slot in self._slots if slot.cell.name in names and not slot.cell.quality]

    def _score(self, save: Callable[[], object]) -> None:
        slots = {slot.work.task.name: slot for slot in self._slots}
        speeds = [
            slot.cell.decode_tokens_per_s.median for slot in self._slots if slot.cell.decode_tokens_per_s
        ]
        sample_tokens = max(1, min(_SAMPLE_TOKENS, int(_SAMPLE_LIMIT_S * max(speeds, default=1))))
        scorer = scoring.Scorer(self._rig.workers, self._skipped_by, sample_tokens, self._rig.progress)
        for groups in self._scored():
            for group, found in scorer.score(groups, lambda work: not slots[work.task.name].cell.quality):
                if isinstance(found, NtbenchError):
                    found = QualityRecord(note=f"{scoring.NOT_MEASURED}: {self._rig.scrub(found.cause)}")
                for slot in (slots[work.task.name] for work in group):
                    slot.cell = updated(slot.cell, quality=slot.cell.quality or found)
                save()

    def _presented(self, slot: Slot, stopped: str | None) -> Cell:
        cell, done, wanted = slot.cell, repeats_done(slot.cell), slot.wanted
        if slot.error and (cell.status == "failed" or not done):
            reason = self._rig.scrub(" ".join(str(slot.error).split()))
            return cell.model_copy(update={"reason": reason})
        if done < wanted and not (done and (stopped or slot.error)):
            reason = f"{stopped or 'The run is unfinished'}: {done} of {wanted} repeats are done."
            return cell.model_copy(update={"reason": f"{reason} --resume goes on."})
        warnings = [*cell.warnings, *cautions.of_cell(cell)]
        if done < wanted:
            warnings.append(f"{cautions.FEWER_REPEATS}: {done} of {wanted} were run. --resume adds the rest.")
        quality = cell.quality or (scoring.NOT_MEANINGFUL if cell.model.synthetic else None)
        return cell.model_copy(update={"status": "ok", "warnings": tuple(warnings), "quality": quality})


def _reopened(cell: Cell) -> Cell:
    """A saved cell without what `Runner.cells` added to it."""
    added = (cautions.FEWER_REPEATS, *cautions.CELL_KINDS)
    unscored = cell.quality and (cell.quality.note or "").startswith(scoring.NOT_MEASURED)
    return updated(
        cell,
        status="not_run",
        reason=None,
        quality=None if unscored else cell.quality,
        warnings=tuple(warning for warning in cell.warnings if not warning.startswith(added)),
    )


def _labelled(progress: Progress, label: str) -> Progress:
    """One bar for all the steps of a repeat."""
    return lambda task, done, total: progress(label, min(done, 0.99 * total), total)
