"""Finds the staged copy of a model by its fingerprint, and makes sure that it is the file's equal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic

from ntbench.common.errors import MismatchError, NtbenchError, UnavailableError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.common.progress import Progress, silent
from ntbench.engine.models.model import Model
from ntbench.engine.staging.catalog import StagedModel, staged_models
from ntbench.engine.staging.manifest import Staging
from ntbench.engine.staging.tensors import (
    checksum,
    files_stamp,
    for_each_tensor,
    padded_chunks,
    staging_order,
)
from ntbench.engine.staging.volume import ReaderT_co, StagedVolume


@dataclass
class Survey(Generic[ReaderT_co]):
    """The staged drives that could be read, and why the others could not."""

    volumes: list[StagedVolume[ReaderT_co]] = field(default_factory=list)
    problems: list[NtbenchError] = field(default_factory=list)

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """One bad drive must not hide a model on another."""
        try:
            yield
        except NtbenchError as error:
            self.problems.append(error)

    def raise_problems(self) -> None:
        """Raise them all as one error. Damage decides its exit code, or else the first problem does."""
        if self.problems:
            kinds = [type(problem) for problem in self.problems]
            causes = "\n".join(problem.cause for problem in self.problems)
            fixes = "\n".join(dict.fromkeys(problem.fix for problem in self.problems))
            raise (MismatchError if MismatchError in kinds else kinds[0])(causes, fixes)

    def models(self, only: Model | None = None) -> list[StagedModel[ReaderT_co]]:
        """The staged models, or the copies of `only`, newest first."""
        models = staged_models(self.volumes)
        return [staged for staged in models if not only or staged.staging.fingerprint == only.fingerprint]

    def find(self, model: Model, kind: str, fix: str) -> StagedModel[ReaderT_co]:
        """The newest whole copy. `kind` says which drives were surveyed, and `fix` how to get one."""
        for staged in self.models(model):
            if staged.complete:
                return staged
        causes = [f"No {kind} holds {model.name} ({model.fingerprint[:12]})."]
        causes += _near_misses(model, self.models())
        causes += (problem.cause for problem in self.problems)
        fixes = dict.fromkeys(problem.fix for problem in self.problems)
        raise UnavailableError(" ".join(causes), "\n".join([*fixes, fix]))


def _near_misses(model: Model, models: Iterable[StagedModel[ReaderT_co]]) -> Iterator[str]:
    for staged in models:
        staging = staged.staging
        if staging.fingerprint == model.fingerprint:
            yield f"It is striped over {len(staging.shares_bytes)} drives; found {len(staged.parts)}."
        elif staging.name == model.name:
            yield f"{staging.title} is staged, but is a different file."


def check_fresh(model: Model, staging: Staging, progress: Progress = silent) -> None:
    """Refuse a copy whose file has been edited since, which a sampled fingerprint can miss.

    A file that may have changed, such as a copy, is checked against every checksum, once.
    """
    stamp = files_stamp(model)
    if stamp == staging.files_stamp:
        return
    receipt = cache_folder() / "staged" / f"{staging.id}-{stamp}"
    with suppress(OSError):
        if receipt.exists():
            return
    if changed := _changed_tensors(model, staging, progress):
        raise MismatchError(
            f"The staged copy of {staging.title} is stale: {changed[0]} differs in {model.paths[0].name}.",
            "Stage it again: sudo ntbench stage MODEL DEVICE (first `sudo ntbench unbind DEVICE`, if bound).",
        )
    with suppress(NtbenchError):  # without a receipt the check is only repeated
        write_atomically(receipt, b"")


def _changed_tensors(model: Model, staging: Staging, progress: Progress) -> list[str]:
    tensors = staging_order(model)
    staged = {(tensor.shard, tensor.offset, tensor.size_bytes): tensor.sha256 for tensor in staging.tensors}

    def differs(index: int) -> bool:
        tensor = tensors[index]
        expected = staged.get((tensor.shard, tensor.offset, tensor.size_bytes))
        return expected != checksum(padded_chunks(model, tensor))

    sizes_bytes = [tensor.size_bytes for tensor in tensors]
    verdicts = for_each_tensor(differs, sizes_bytes, "Comparing the file with its staged copy", progress)
    return [tensor.name for tensor, verdict in zip(tensors, verdicts, strict=True) if verdict]
