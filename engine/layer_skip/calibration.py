"""A model's measurements on a calibration text. Each is made once, and cached."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pydantic import FiniteFloat, TypeAdapter

from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.common.progress import Progress
from ntbench.engine.assembly import Engine, open_engine
from ntbench.engine.evaluation.quality import WINDOW, Quality, estimate_skip
from ntbench.engine.evaluation.texts import builtin_text
from ntbench.engine.layer_skip.trials import DamageTrials, layer_cosines
from ntbench.engine.models import Model, Sublayer
from ntbench.engine.settings import Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer

MIN_TOKENS = 64
MAX_TOKENS = 2048
MAX_SEARCH_TOKENS = 1024
_MAX_CHARACTERS = 32 * MAX_TOKENS  # tokenizing the rest of a long file would only take time
_CACHE_VERSION = 1
_QUALITY_FIGURES = 7


class Calibration:
    """Loads the full model, for as long as `stack` lasts, only if the cache lacks a measurement."""

    def __init__(
        self, model: Model, settings: Settings, text: str | None, stack: ExitStack, progress: Progress
    ) -> None:
        self._model = model
        self._settings = settings
        self._text = (builtin_text("calibration") if text is None else text)[:_MAX_CHARACTERS]
        self._stack = stack
        self._progress = progress
        self._path = _cache_path(model, self._text)
        self._cache = _load(self._path)

    def cosines(self) -> list[float]:
        def measure() -> list[float]:
            return layer_cosines(self._engine.sequence, self._tokens, self._progress)

        return self._measured("cosines", len(self._model.layers), measure)

    def damage(self, skipped: frozenset[Sublayer], change: frozenset[Sublayer]) -> float:
        """The KL divergence on the calibration text with `skipped ^ change` left out."""
        name = f"damage {_key(skipped ^ change)}"
        return self._measured(name, 1, lambda: [self._trials.damage(skipped, change)])[0]

    def price(self, skipped: frozenset[Sublayer]) -> Quality:
        """On held-out text."""

        def measure() -> Sequence[float]:
            return list(estimate_skip(self._engine, skipped).figures().values())

        perplexity, perplexity_error, kl, kl_error, top1, top1_error, tokens = self._measured(
            f"price {_key(skipped)}", _QUALITY_FIGURES, measure
        )
        return Quality(perplexity, perplexity_error, kl, kl_error, top1, top1_error, int(tokens))

    def _measured(self, name: str, count: int, measure: Callable[[], Sequence[float]]) -> list[float]:
        if len(self._cache.get(name, ())) != count:
            self._cache[name] = list(measure())
            with suppress(NtbenchError):  # a cache that cannot be written only costs time
                write_atomically(self._path, json.dumps(self._cache))
        return self._cache[name]

    @cached_property
    def _tokens(self) -> list[int]:
        tokens = Tokenizer(self._model).encode(self._text, special=False)
        if len(tokens) < MIN_TOKENS:
            raise InputError(
                f"The calibration text has {len(tokens)} tokens, and needs at least {MIN_TOKENS}.",
                "Give a few hundred words of the kind of text that the model will see.",
            )
        return tokens[: min(MAX_TOKENS, self._model.config.context)]

    @cached_property
    def _engine(self) -> Engine:
        settings = replace(self._settings, skipped=frozenset(), context=max(len(self._tokens), WINDOW))
        return self._stack.enter_context(open_engine(self._model, settings, progress=self._progress))

    @cached_property
    def _trials(self) -> DamageTrials:
        return DamageTrials(self._engine.sequence, self._tokens[:MAX_SEARCH_TOKENS])


def _key(sublayers: Iterable[Sublayer]) -> str:
    return ",".join(f"{sublayer.kind[0]}{sublayer.layer}" for sublayer in sorted(sublayers))


def _cache_path(model: Model, text: str) -> Path:
    texts = hashlib.sha256(json.dumps([text, builtin_text("held-out")]).encode()).hexdigest()
    return cache_folder() / "calibration" / f"{model.fingerprint[:32]}-{texts[:16]}-v{_CACHE_VERSION}.json"


def _load(path: Path) -> dict[str, list[float]]:
    """A file that is missing or damaged holds no measurements."""
    try:
        return TypeAdapter(dict[str, list[FiniteFloat]]).validate_json(path.read_bytes())
    except (OSError, ValueError):
        return {}
