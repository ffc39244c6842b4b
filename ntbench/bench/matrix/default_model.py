"""The model that `compare` runs when it is given none."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ntbench.common.errors import InputError, NtbenchError, UnavailableError
from ntbench.common.files import cache_folder
from ntbench.common.progress import Progress, silent
from ntbench.engine.models import ModelConfig, open_model

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONFIG = ModelConfig(
    "llama",
    layers=30,
    hidden=576,
    feed_forward=1536,
    heads=9,
    kv_heads=3,
    head_size=64,
    vocabulary=49152,
    context=8192,
    tied=True,
)


def default_model(progress: Progress = silent, quantization: str = "Q8_0") -> tuple[Path, str | None]:
    """Return the model's path, and a note for the user if it is only a stand-in."""
    folder = cache_folder() / "models"
    real = folder / f"smollm2-135m-instruct-{quantization.lower()}.gguf"
    stand_in = folder / f"synthetic-135m-{quantization.lower()}.gguf"
    if _is_sound(real):
        return real, None
    with _alone_in(folder):
        try:
            if not _is_sound(real):  # another run may have made it while we waited
                _import(real, quantization, progress)
            return real, None
        except (InputError, UnavailableError) as error:
            if not _is_sound(stand_in):
                _synthesize(stand_in, quantization, progress)
            return stand_in, (
                f"{error.cause} A synthetic model of the same shape stands in for it: "
                "it is for measuring speed, and its text means nothing."
            )


def _import(path: Path, quantization: str, progress: Progress) -> None:
    from ntbench.engine.convert import import_model

    path.unlink(missing_ok=True)
    import_model(HUB_ID, path, quantization, progress)


def _synthesize(path: Path, quantization: str, progress: Progress) -> None:
    from ntbench.engine.synth import synthesize

    path.unlink(missing_ok=True)
    synthesize(path, _CONFIG, quantization, name="Synthetic 135M", progress=progress)


def _is_sound(path: Path) -> bool:
    try:
        open_model(path)
    except InputError:
        return False
    return True


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise NtbenchError(
            f"Cannot keep the default model in {folder}: {error.strerror}.",
            "Set XDG_CACHE_HOME to a folder that you may write to, or name a model.",
        ) from error
    with lock:
        with suppress(OSError):  # without locks two runs repeat the work, but each write is still atomic
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
