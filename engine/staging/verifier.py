"""Reads staged drives back and compares them with their checksums."""

from collections.abc import Iterator

from ntbench.common.progress import Progress
from ntbench.engine.staging.catalog import StagedModel
from ntbench.engine.staging.drive import Drive
from ntbench.engine.staging.gpt import table_without_backup
from ntbench.engine.staging.tensors import CHUNK_BYTES, checksum, for_each_tensor
from ntbench.engine.staging.volume import Volume


def damaged_tensors(staged: StagedModel[Drive], progress: Progress) -> list[str]:
    """The names of the tensors that are not as they were written. The model must be complete."""
    striping = staged.striping()
    positions = staged.staging.positions()

    def chunks(position: int, size_bytes: int) -> Iterator[memoryview]:
        for done_bytes in range(0, size_bytes, CHUNK_BYTES):
            for run in striping.runs(position + done_bytes, min(CHUNK_BYTES, size_bytes - done_bytes)):
                yield staged.drives[run.drive].read(run.offset, run.size_bytes)

    def differs(index: int) -> bool:
        tensor, position = positions[index]
        return checksum(chunks(position, tensor.padded_bytes)) != tensor.sha256

    tensors = staged.staging.tensors
    sizes_bytes = [tensor.size_bytes for tensor in tensors]
    verdicts = for_each_tensor(differs, sizes_bytes, f"Reading back {staged.staging.name}", progress)
    return [tensor.name for tensor, verdict in zip(tensors, verdicts, strict=True) if verdict]


def damaged_spares(volume: Volume[Drive]) -> list[str]:
    """What is damaged, though the drive works without it."""
    spares = {
        "one copy of the manifest": all(volume.copies),
        "the backup partition table": not table_without_backup(volume.drive),
    }
    return [name for name, whole in spares.items() if not whole]
