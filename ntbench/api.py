"""The functions that `ntbench` exports. Like the command line, they keep working in every later release."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from ntbench.bench import comparison
from ntbench.bench.request import Request
from ntbench.common.errors import InputError
from ntbench.common.sizes import parse_size
from ntbench.engine.assembly import open_engine
from ntbench.engine.decoding import generate as generation
from ntbench.engine.decoding.sampler import Sampling
from ntbench.engine.decoding.speculative.speculation import open_draft, prepare_speculation, spare_context
from ntbench.engine.models.loader import open_model
from ntbench.engine.settings import BackendName, Settings, SourceName
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from ntbench.reports import page, storage
from ntbench.reports.result import Result

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Generation:
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    text: str


def generate(
    model: PathLike,
    prompt: str,
    *,
    max_tokens: int = 128,
    temperature: float = 0.0,
    seed: int = 0,
    backend: BackendName | None = None,
    vram: int | str | None = None,
    ram: int | str | None = None,
    source: SourceName = "direct",
    draft: PathLike | None = None,
) -> Generation:
    """Load a model and continue a prompt, as `ntbench run` does. Sizes are bytes, or text such as "24G"."""
    _check_choice("source", source, SourceName)
    if not prompt or max_tokens < 1:
        raise InputError("There is nothing to generate.", "Give a prompt, and a max_tokens of 1 or more.")
    settings, sampling = _settings(backend, vram, ram), Sampling(temperature=temperature, seed=seed)
    opened = open_model(Path(model))
    tokenizer = Tokenizer(opened)
    prompt_ids = tokenizer.encode(prompt)
    choice = None if draft is None else os.fspath(draft)
    context = len(prompt_ids) + max_tokens + spare_context(choice)
    settings = replace(settings, source=source, context=context)
    with open_engine(opened, settings, open_draft(opened, choice)) as engine:
        speculation = prepare_speculation(engine, choice)
        passes = generation.generate(
            engine.transformer, prompt_ids, max_tokens, sampling, tokenizer.stop_ids, speculation
        )
        token_ids = [token for new in passes for token in new]
    return Generation(tuple(prompt_ids), tuple(token_ids), tokenizer.decode(token_ids))


def compare(
    *models: PathLike,
    output: PathLike,
    profile: PathLike | None = None,
    resume: bool = False,
    backend: BackendName | None = None,
    vram: int | str | None = None,
    ram: int | str | None = None,
) -> Result:
    """Run a profile and write result.json and report.html to `output`, as `ntbench compare` does."""
    settings = _settings(backend, vram, ram)
    request = Request(
        models=tuple(map(Path, models)),
        profile=None if profile is None else os.fspath(profile),
        backend=backend,
        vram_bytes=settings.vram_bytes,
        ram_bytes=settings.ram_bytes,
    )
    outcome = comparison.compare(request, Path(output), resume=resume)
    outcome.check()
    return outcome.result


def load_result(path: PathLike) -> Result:
    """Open a result.json, or the folder that holds one."""
    return storage.load_result(Path(path))


def write_report(results: Sequence[Result], path: PathLike, *, labels: Sequence[str] = ()) -> None:
    """Write one HTML page, with several results side by side."""
    if not results:
        raise InputError("There is no result to report.", "Give at least one.")
    page.write_report(results, Path(path), labels)


def _settings(backend: BackendName | None, vram: int | str | None, ram: int | str | None) -> Settings:
    if backend is not None:
        _check_choice("backend", backend, BackendName)
    vram_bytes, ram_bytes = (parse_size(size) if isinstance(size, str) else size for size in (vram, ram))
    return Settings(backend=backend, vram_bytes=vram_bytes, ram_bytes=ram_bytes)


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"There is no {name} {value!r}.", f"Choose from: {', '.join(get_args(choices))}.")
