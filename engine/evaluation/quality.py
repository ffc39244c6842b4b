"""What a lossy model costs in quality, against the full model on held-out text."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.common.files import atomic_file
from ntbench.common.progress import Progress, silent
from ntbench.engine.assembly import Engine
from ntbench.engine.backends.base import Floats
from ntbench.engine.decoding.generate import generate
from ntbench.engine.evaluation.scoring import divergence, log_softmax, predictions
from ntbench.engine.evaluation.texts import builtin_text
from ntbench.engine.models import Sublayer
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.tokenizer.tokenizer import Tokenizer

WINDOW = 512
"""The held-out text is scored in two windows of this many tokens, so the context must hold one."""

SAMPLE_PROMPT = "The best way to learn a new language is"
_WINDOWS = 2
_QUICK_WINDOW = 256
# Neighbouring tokens are not independent, so the errors come from the means of runs this long.
_RUN = 32
_LOWEST_STORED = -1000.0


@dataclass(frozen=True)
class Quality:
    """Each error is one standard error."""

    perplexity: float
    perplexity_error: float
    kl: float  # KL(full model || this one), in nats a token
    kl_error: float
    top1: float  # the share of positions with the full model's likeliest token
    top1_error: float
    tokens: int
    sample: str = ""  # what the model writes after SAMPLE_PROMPT

    def figures(self) -> dict[str, float]:
        """Every field but the sample."""
        return {name: value for name, value in asdict(self).items() if not isinstance(value, str)}


def record_reference(
    engine: Engine, path: Path, progress: Progress = silent, sample_tokens: int = 32
) -> Quality | None:
    """Write the full model's predictions to a scratch file, and return its own quality.

    A synthetic model has no meaningful quality: it gives None, and writes nothing.
    """
    if engine.model.synthetic:
        return None
    tokenizer = Tokenizer(engine.model)
    windows = _held_out_windows(engine, tokenizer)
    with atomic_file(path) as file:
        file.write(_header(engine, windows))
        rows = _scored_rows(engine.sequence, windows, progress)
        figures = [(-row[token], 0.0, 1.0) for token, row in _recorded(rows, file)]
    return _summarise(figures, _sample(engine, tokenizer, sample_tokens))


def measure_quality(
    engine: Engine, path: Path, progress: Progress = silent, sample_tokens: int = 32
) -> Quality | None:
    """Compare a model with the one whose predictions `record_reference` wrote. None for a synthetic model."""
    if engine.model.synthetic:
        return None
    tokenizer = Tokenizer(engine.model)
    windows = _held_out_windows(engine, tokenizer)
    header = _header(engine, windows)
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            raise InputError(
                f"{engine.model.name} reads the held-out text as other tokens than its reference model.",
                "Compare two files of the same model.",
            )
        figures = [
            _compare_rows(log_softmax(np.fromfile(file, np.float16, len(row)).astype(np.float32)), row, token)
            for token, row in _scored_rows(engine.sequence, windows, progress)
        ]
    return _summarise(figures, _sample(engine, tokenizer, sample_tokens))


def estimate_skip(engine: Engine, skipped: Collection[Sublayer]) -> Quality:
    """A quick figure from two short passes of the full model's engine, with no file and no sample."""
    sequence = engine.sequence
    window = _held_out_windows(engine, Tokenizer(engine.model))[0][: min(_QUICK_WINDOW, sequence.context)]
    full = list(predictions(sequence, window[:-1]))
    return compare_predictions(full, predictions(sequence, window[:-1], skipped), window[1:])


def compare_predictions(full: Iterable[Floats], lossy: Iterable[Floats], following: Sequence[int]) -> Quality:
    """From two models' rows of logits, and the token that truly follows each."""
    rows = zip(map(log_softmax, full), map(log_softmax, lossy), following, strict=True)
    return _summarise([_compare_rows(*row) for row in rows])


def _compare_rows(reference: Floats, row: Floats, token: int) -> tuple[float, float, float]:
    """The loss on the true `token`, the divergence and the agreement of one row of log probabilities."""
    return -float(row[token]), divergence(reference, row), float(reference.argmax() == row.argmax())


def _summarise(figures: Sequence[tuple[float, float, float]], sample: str = "") -> Quality:
    (loss, loss_error), kl, top1 = map(_mean_and_error, np.array(figures, np.float64).T)
    perplexity = math.exp(min(loss, 700))  # a wrecked model must not overflow
    return Quality(perplexity, perplexity * loss_error, *kl, *top1, len(figures), sample)


def _mean_and_error(values: NDArray[np.float64]) -> tuple[float, float]:
    means = [run.mean() for run in np.array_split(values, max(2, len(values) // _RUN))]
    return float(values.mean()), float(np.std(means, ddof=1) / math.sqrt(len(means)))


def _held_out_windows(engine: Engine, tokenizer: Tokenizer) -> list[list[int]]:
    size = min(WINDOW, engine.model.config.context)
    start = tokenizer.encode("")  # each window begins as a text does: with the BOS token, if any
    text = tokenizer.encode(builtin_text("held-out"))[len(start) :]
    step = size - len(start)
    return [start + text[first : first + step] for first in range(0, len(text) - 1, step)][:_WINDOWS]


def _header(engine: Engine, windows: Sequence[Sequence[int]]) -> bytes:
    return np.array([engine.model.config.vocabulary, *chain(*windows)], np.int32).tobytes()


def _scored_rows(
    sequence: TokenSequence, windows: Sequence[Sequence[int]], progress: Progress
) -> Iterator[tuple[int, Floats]]:
    """Each token but a window's first, with the log probabilities that the model had for its place."""
    for done, window in enumerate(windows):
        progress("Scoring quality", done, len(windows))
        yield from zip(window[1:], map(log_softmax, predictions(sequence, window[:-1])), strict=True)
    progress("Scoring quality", len(windows), len(windows))


def _recorded(rows: Iterable[tuple[int, Floats]], file: BinaryIO) -> Iterator[tuple[int, Floats]]:
    for token, row in rows:
        # With the largest at zero, F16 is finest for the likeliest tokens.
        file.write(np.maximum(row - row.max(), _LOWEST_STORED).astype(np.float16).tobytes())
        yield token, row


def _sample(engine: Engine, tokenizer: Tokenizer, count: int) -> str:
    prompt_ids = tokenizer.encode(SAMPLE_PROMPT)
    count = min(count, engine.sequence.context - len(prompt_ids))
    if count < 1:
        return ""
    passes = generate(engine.sequence, prompt_ids, count, stop_tokens=tokenizer.stop_ids)
    return tokenizer.decode(list(chain(*passes)))
