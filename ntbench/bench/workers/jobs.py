"""The work around the timed repeats, as it runs in a worker: read trials, skip calibration and quality.

The fork server loads this module, so what only some jobs need is imported by those.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ntbench.bench.workers.repeat import ModelFile
from ntbench.common.errors import UnavailableError
from ntbench.common.progress import Progress
from ntbench.engine.assembly import open_engine, open_source
from ntbench.engine.models.model import Sublayer
from ntbench.engine.planning.probes import measure_bandwidths, probe_ring, source_bandwidth
from ntbench.engine.planning.roofline import Bandwidths
from ntbench.engine.settings import Settings, SourceName
from ntbench.engine.sources.files import ModelFiles

if TYPE_CHECKING:
    from ntbench.engine.evaluation.quality import Quality
    from ntbench.engine.layer_skip.skip import Skip
    from ntbench.engine.sources.inventory import DriveDescription

T = TypeVar("T")

_TRIALS = 3
_TRIAL_S = 0.7


def ceilings(file: ModelFile, settings: Settings, progress: Progress) -> Bandwidths:
    return measure_bandwidths(file.open(), settings, progress)


def staged_drives(file: ModelFile, name: SourceName, progress: Progress) -> tuple["DriveDescription", ...]:
    from ntbench.engine.sources.inventory import describe_drives

    return describe_drives(file.open(), name, progress)


def read_trial(file: ModelFile, name: SourceName, progress: Progress) -> tuple[list[float], float]:
    """Several bandwidths of a source with nothing computed, and its CPU seconds per GB."""
    model, bandwidths = file.open(), []
    ring = probe_ring(model)
    with closing(ModelFiles(model.paths)) as files, open_source(name, model, files, ring) as source:
        read_bytes, cpu_s = 0.0, time.process_time()
        for trial in range(_TRIALS):
            progress(f"Reading by {name}", trial, _TRIALS)
            began_s = time.perf_counter()
            bandwidths.append(source_bandwidth(model, source, ring, _TRIAL_S))
            read_bytes += bandwidths[-1] * (time.perf_counter() - began_s)
        return bandwidths, (time.process_time() - cpu_s) / read_bytes * 1e9


def skipped_sublayers(
    file: ModelFile, settings: Settings, skip: "Skip", progress: Progress
) -> frozenset[Sublayer]:
    from ntbench.engine.layer_skip.skip import choose_skipped

    model = file.open()
    return _by_any_source(lambda usable: choose_skipped(model, usable, skip, progress), settings)


def quality(
    file: ModelFile, settings: Settings, logits: Path, sample_tokens: int, progress: Progress
) -> "Quality | None":
    """Score a model against the reference's logits. If there are none yet, this model is the reference."""
    from ntbench.engine.evaluation.quality import measure_quality, record_reference

    model, score = file.open(), measure_quality if logits.exists() else record_reference

    def run(usable: Settings) -> "Quality | None":
        with open_engine(model, usable, progress=progress) as engine:
            return score(engine, logits, progress, sample_tokens)

    return _by_any_source(run, settings)


def _by_any_source(work: Callable[[Settings], T], settings: Settings) -> T:
    """Nothing here is timed, and every source gives the same numbers."""
    try:
        return work(replace(settings, source="direct"))
    except UnavailableError:
        return work(replace(settings, source="mmap-advised"))
