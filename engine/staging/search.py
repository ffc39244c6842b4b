"""Finds the staged copy of a model by its fingerprint, and checks that the file has not changed since."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Generic

from ntbench.common.errors import MismatchError, NtbenchError, UnavailableError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.common.progress import Progress, silent
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model
from ntbench.engine.staging.catalog import StagedModel, staged_models
from ntbench.engine.staging.manifest import Staging
from ntbench.engine.staging.tensors import checksum, files_stamp, map_tensors, padded_chunks, staging_order
from ntbench.engine.staging.volume import ReaderT_co, StagedVolume


@dataclass
class Survey(Generic[ReaderT_co]):
    """The staged drives that could be read, and why the others could not."""

    volumes: list[StagedVolume[ReaderT_co]] = field(default_factory=list)
    problems: list[NtbenchError] = field(default_factory=list)

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Record an error and carry on, so that one bad drive does not hide a model on another."""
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
        """The newest complete copy. `kind` says which drives were surveyed, and `fix` how to get one."""
        for staged in self.models(model):
            if staged.complete:
                return staged
        causes = [f"No {kind} holds {model.name} ({model.fingerprint[:12]})."]
        for staged in self.models():
            staging, found = staged.staging, len(staged.parts)
            if staging.fingerprint == model.fingerprint:
                causes.append(f"It is striped over {len(staging.shares_bytes)} drives; found {found}.")
            elif staging.name == model.name:
                causes.append(f"{staging.title} is staged, but is a different file.")
        causes += (problem.cause for problem in self.problems)
        fixes = dict.fromkeys(problem.fix for problem in self.problems)
        raise UnavailableError(" ".join(causes), "\n".join([*fixes, fix]))


def check_fresh(model: Model, staging: Staging, progress: Progress = silent) -> None:
    """Refuse a copy whose file was edited after staging. The fingerprint samples, and so can miss that.

    A file with another inode, size or time is hashed in full, and a match is remembered in the cache.
    """
    stamp = files_stamp(model)
    if stamp == staging.files_stamp:
        return
    receipt = cache_folder() / "staged" / f"{staging.id}-{stamp}"
    with suppress(OSError):
        if receipt.exists():
            return
    tensors = staging_order(model)
    sha256s = {(tensor.shard, tensor.offset, tensor.size_bytes): tensor.sha256 for tensor in staging.tensors}

    def differs(tensor: Tensor, _: int) -> bool:
        expected = sha256s.get((tensor.shard, tensor.offset, tensor.size_bytes))
        return expected != checksum(padded_chunks(model, tensor))

    verdicts = map_tensors(differs, tensors, "Comparing the file with its staged copy", progress)
    if changed := [tensor.name for tensor in compress(tensors, verdicts)]:
        raise MismatchError(
            f"The staged copy of {staging.title} is stale: {changed[0]} differs in {model.paths[0].name}.",
            "Stage it again: sudo ntbench stage MODEL DEVICE (first `sudo ntbench unbind DEVICE`, if bound).",
        )
    with suppress(NtbenchError):  # without a receipt the check is only repeated
        write_atomically(receipt, b"")
