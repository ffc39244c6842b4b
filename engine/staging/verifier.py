"""Reads staged drives back and compares them with their checksums."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import compress

from ntbench.common.errors import MismatchError, UnavailableError
from ntbench.common.progress import Progress
from ntbench.engine.models import Model
from ntbench.engine.staging.block_device import BlockReader
from ntbench.engine.staging.catalog import StagedModel
from ntbench.engine.staging.gpt import table_without_backup
from ntbench.engine.staging.manifest import StagedTensor
from ntbench.engine.staging.search import Survey, check_fresh
from ntbench.engine.staging.tensors import CHUNK_BYTES, checksum, map_tensors
from ntbench.engine.staging.volume import StagedVolume

_MOST_NAMES = 5


def verify_models(
    survey: Survey[BlockReader], model: Model | None, bars: Callable[[], AbstractContextManager[Progress]]
) -> Iterator[StagedModel[BlockReader]]:
    """Yield each staged model (or copy of `model`) that is intact. The rest go into `survey.problems`."""
    for volume in survey.volumes:
        for spare in damaged_spares(volume):
            cause = f"On {volume.drive.name}, {spare} is damaged."
            survey.problems.append(MismatchError(cause, "The next `stage` there mends it."))
    if not survey.models(model) and not survey.problems:
        raise UnavailableError(
            f"No staged {f'copy of {model.name}' if model else 'model'} was found, so nothing was verified.",
            "See what is staged: sudo ntbench stage --list",
        )
    for staged in survey.models(model):
        with survey.noting_problems():
            with bars() as progress:
                _verify(staged, model, progress)
            yield staged


def _verify(staged: StagedModel[BlockReader], model: Model | None, progress: Progress) -> None:
    subject = f"{staged.staging.title} on {staged.location}"
    if not staged.complete:
        raise UnavailableError(f"{subject} cannot be verified.", "Name all of its drives, or none.")
    if damaged := damaged_tensors(staged, progress):
        more = f" and {len(damaged) - _MOST_NAMES} more" if len(damaged) > _MOST_NAMES else ""
        raise MismatchError(
            f"{subject} is damaged in {', '.join(damaged[:_MOST_NAMES])}{more}.",
            "Stage the model again: sudo ntbench stage MODEL DEVICE",
        )
    if model:
        check_fresh(model, staged.staging, progress)


def damaged_tensors(staged: StagedModel[BlockReader], progress: Progress) -> list[str]:
    """The names of the tensors that fail their checksums. The model must be complete."""

    def chunks(position: int, size_bytes: int) -> Iterator[memoryview]:
        for start in range(0, size_bytes, CHUNK_BYTES):
            for span in staged.striping.ranges(position + start, min(CHUNK_BYTES, size_bytes - start)):
                yield staged.drives[span.drive].read(span.offset, span.size_bytes)

    def differs(tensor: StagedTensor, position: int) -> bool:
        return checksum(chunks(position, tensor.padded_bytes)) != tensor.sha256

    tensors = staged.staging.tensors
    verdicts = map_tensors(differs, tensors, f"Reading back {staged.staging.name}", progress)
    return [tensor.name for tensor in compress(tensors, verdicts)]


def damaged_spares(volume: StagedVolume[BlockReader]) -> list[str]:
    """The redundant copies that are damaged. The drive still works without them."""
    spares = {
        "one copy of the manifest": all(volume.copies),
        "the backup partition table": not table_without_backup(volume.drive),
    }
    return [name for name, whole in spares.items() if not whole]
