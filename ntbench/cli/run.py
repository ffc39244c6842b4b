"""`ntbench run`: continue one prompt."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ntbench.cli import generating, options
from ntbench.common.errors import InputError
from ntbench.common.text import read_text

if TYPE_CHECKING:
    from ntbench.engine.models.model import Model


def command(
    model_path: options.Model,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The text to continue.")
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read the prompt from a file.")
    ] = None,
    tokens: Annotated[
        int, typer.Option("--tokens", "-n", min=1, metavar="TOKENS", help="The most tokens to generate.")
    ] = 128,
    ignore_stop: Annotated[
        bool, typer.Option("--ignore-stop", help="Go on past the model's stop token.")
    ] = False,
    temperature: generating.Temperature = 0.0,
    top_k: generating.TopK = 0,
    top_p: generating.TopP = 1.0,
    min_p: generating.MinP = 0.0,
    repeat_penalty: generating.RepeatPenalty = 1.0,
    seed: generating.Seed = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    source: options.Source = None,
    offload: options.Offload = None,
    context: options.Context = None,
    skip: generating.Fraction = None,
    skip_threshold: generating.Threshold = None,
    skip_method: generating.Method = None,
    calibration: generating.Calibration = None,
    draft: generating.Draft = None,
    tree_size: generating.TreeSize = None,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt, taken as it is, with no chat template."""
    from ntbench.cli import terminal
    from ntbench.engine.decoding.generate import generate
    from ntbench.engine.decoding.sampler import Sampling
    from ntbench.engine.decoding.speculative.speculation import spare_context
    from ntbench.engine.models.loader import open_model
    from ntbench.engine.tokenizer.tokenizer import Tokenizer

    sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, generating.seed_or_random(seed))
    request = generating.skip_request(skip, skip_threshold, skip_method, calibration)
    settings = options.settings(
        backend=backend, threads=threads, vram=vram, ram=ram, source=source, offload=offload
    )
    text = _read_prompt(prompt, prompt_file)
    model = open_model(model_path)
    tokenizer = Tokenizer(model)
    prompt_ids = tokenizer.encode(text)
    count = _tokens_that_fit(model, context, prompt_file, len(prompt_ids), tokens)
    needed = len(prompt_ids) + count + spare_context(draft)
    stop_ids = () if ignore_stop else tokenizer.stop_ids

    tally = generating.Tally()
    with generating.start(
        model, replace(settings, context=context or needed), request, draft, tree_size
    ) as started:
        engine, speculation = started.engine, started.speculation
        passes = tally.count(generate(engine.transformer, prompt_ids, count, sampling, stop_ids, speculation))
        if not as_json:
            generating.print_text(tokenizer, passes)
            terminal.note(tally.summary(speculation))
            return
        token_ids = [token for new in passes for token in new]
    terminal.print_json(
        {
            "prompt_ids": prompt_ids,
            "token_ids": token_ids,
            "text": tokenizer.decode(token_ids),
            "stop_reason": "stop_token" if token_ids[-1] in stop_ids else "length",
            "prompt_s": tally.pass_s[0],
            "decode_tokens_per_s": tally.decode_tokens_per_s,
            "tokens_per_pass": tally.tokens_per_pass,
            "tree_size": speculation.mean_tree_size if speculation else None,
            "backend": engine.settings.backend,
            "seed": sampling.seed if sampling.temperature else None,
            "skipped": [sublayer._asdict() for sublayer in sorted(engine.settings.skipped)],
            "quality": started.quality and started.quality.figures(),
        }
    )


def _read_prompt(prompt: str | None, path: Path | None) -> str:
    if (prompt is None) == (path is None):
        cause = "There is no prompt." if path is None else "There are two prompts."
        raise InputError(cause, "Give either -p TEXT or --prompt-file FILE.")
    text = read_text(path, "prompt file", generating.TEXT_LIMIT_BYTES) if path else prompt
    if not text:
        raise InputError(f"The {_prompt_name(path)} is empty.", "Give the model some text to continue.")
    return text


def _prompt_name(path: Path | None) -> str:
    return f"prompt in {path}" if path else "prompt"


def _tokens_that_fit(
    model: "Model", context: int | None, path: Path | None, prompt_tokens: int, wanted: int
) -> int:
    from ntbench.cli import terminal

    own = model.architecture.context
    limit = min(context or own, own)
    if prompt_tokens >= limit:
        raise InputError(
            f"The {_prompt_name(path)} has {prompt_tokens} tokens, and fills the context of {limit}.",
            "Shorten it, or give a larger --context."
            if prompt_tokens < own
            else f"Shorten it: the model reads at most {own} tokens.",
        )
    if prompt_tokens + wanted > limit:
        terminal.note(
            f"The context of {limit} has room for {limit - prompt_tokens} new tokens, not {wanted}."
        )
    return min(wanted, limit - prompt_tokens)
