"""Gives each lossy cell its quality. Cells that compute the same thing are scored once."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ntbench.bench.matrix.work import Work
from ntbench.bench.workers import jobs
from ntbench.bench.workers.pool import Workers
from ntbench.bench.workers.repeat import ModelFile
from ntbench.common.errors import NtbenchError
from ntbench.common.progress import Progress
from ntbench.engine.evaluation import SAMPLE_PROMPT, Quality
from ntbench.engine.models import Model, Sublayer
from ntbench.reports.result import QualityRecord

NOT_MEANINGFUL = QualityRecord(note="not meaningful")
NOT_MEASURED = "not measured"


def _lineages(models: Sequence[Model]) -> dict[str, Hashable]:
    """Files of one shape count as quantizations of one model, unless two have the same quantization."""
    files = {model.fingerprint: model for model in models}
    quants: dict[Hashable, list[str]] = defaultdict(list)
    for model in files.values():
        quants[model.config, model.synthetic].append(model.quantization)
    shapes = {fingerprint: (model.config, model.synthetic) for fingerprint, model in files.items()}
    return {
        fingerprint: shape if len(set(quants[shape])) == len(quants[shape]) else fingerprint
        for fingerprint, shape in shapes.items()
    }


def to_score(works: Sequence[Work]) -> list[list[list[Work]]]:
    """For each model that has a lossy cell, its cells grouped by what they lose."""
    lineages: dict[Hashable, dict[Hashable, list[Work]]] = {}
    lineage_of = _lineages([work.model for work in works])
    for work in works:
        lineages.setdefault(lineage_of[work.model.fingerprint], {}).setdefault(work.loss, []).append(work)
    grouped = (list(groups.values()) for groups in lineages.values())
    return [groups for groups in grouped if len(groups) > 1 or groups[0][0].task.point.skip]


class Scorer:
    def __init__(
        self,
        workers: Workers,
        skipped: Callable[[Work], frozenset[Sublayer]],
        sample_tokens: int,
        progress: Progress,
    ) -> None:
        self._workers = workers
        self._skipped = skipped
        self._sample_tokens = sample_tokens
        self._progress = progress

    def score(
        self, groups: list[list[Work]], wanted: Callable[[Work], bool]
    ) -> Iterator[tuple[list[Work], QualityRecord | NtbenchError]]:
        """Score the wanted groups against the largest of their files, with nothing skipped."""
        full = max((group[0] for group in groups), key=lambda work: work.task.subject.pass_bytes)
        missing = [group for group in groups if any(map(wanted, group))]
        if full.model.synthetic or not missing:
            yield from ((group, NOT_MEANINGFUL) for group in missing)
            return
        with tempfile.TemporaryDirectory(prefix="ntbench-") as scratch:
            logits = Path(scratch) / "logits"
            own = self._attempt(full, None, logits)
            for group in missing:
                work = group[0]
                same_file = work.model.fingerprint == full.model.fingerprint
                if isinstance(own, NtbenchError) or (same_file and not work.task.point.skip):
                    yield group, own
                else:
                    yield group, self._attempt(work, full, logits)

    def _attempt(self, work: Work, full: Work | None, logits: Path) -> QualityRecord | NtbenchError:
        """With no `full` model to compare with, this one is recorded as that."""
        try:
            skipped = self._skipped(work) if full else frozenset()
            settings = replace(work.untimed_settings, skipped=skipped)
            job = partial(jobs.quality, ModelFile.of(work.model), settings, logits, self._sample_tokens)
            found = self._workers.run(job, self._progress)
        except NtbenchError as error:
            return error
        if found is None or not math.isfinite(found.kl + found.perplexity):
            return NtbenchError("The model's predictions are not numbers.")
        other = full and full.model.fingerprint != work.model.fingerprint
        return _record(found, f"{full.model.name} {full.model.quantization}" if full and other else None)


def _record(found: Quality, reference: str | None) -> QualityRecord:
    return QualityRecord(
        perplexity=min(found.perplexity, 1e18),
        perplexity_se=min(found.perplexity_error, 1e18),
        kl=found.kl,
        kl_se=found.kl_error,
        top1=found.top1,
        top1_se=found.top1_error,
        reference=reference,
        tokens=found.tokens,
        sample=SAMPLE_PROMPT + found.sample,
    )
