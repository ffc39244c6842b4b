"""`ntbench chat`: talk with a model in its own chat format."""

import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from ntbench.cli import generating, options
from ntbench.common.errors import InputError

if TYPE_CHECKING:
    from ntbench.engine.decoding.chat import Conversation
    from ntbench.engine.tokenizer.tokenizer import Tokenizer

_DEFAULT_CONTEXT = 4096


def command(
    model_path: options.Model,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    tokens: Annotated[
        int | None,
        typer.Option("--tokens", "-n", min=1, metavar="TOKENS", help="The most tokens in a reply."),
    ] = None,
    temperature: generating.Temperature = 0.7,
    top_k: generating.TopK = 0,
    top_p: generating.TopP = 1.0,
    min_p: generating.MinP = 0.05,
    repeat_penalty: generating.RepeatPenalty = 1.0,
    seed: generating.Seed = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    source: options.Source = None,
    offload: options.Offload = None,
    context: options.Context = _DEFAULT_CONTEXT,
    skip: generating.Fraction = None,
    skip_threshold: generating.Threshold = None,
    skip_method: generating.Method = None,
    calibration: generating.Calibration = None,
    draft: generating.Draft = None,
    tree_size: generating.TreeSize = None,
) -> None:
    """Talk with a model. Each line of input is a message; /clear starts afresh and /exit ends."""
    from ntbench.cli import terminal
    from ntbench.engine.decoding.chat import Conversation, chat_prompt
    from ntbench.engine.decoding.sampler import Sampling
    from ntbench.engine.models.loader import open_model
    from ntbench.engine.tokenizer.tokenizer import Tokenizer

    sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, generating.seed_or_random(seed))
    request = generating.skip_request(skip, skip_threshold, skip_method, calibration)
    settings = options.settings(
        backend=backend, threads=threads, vram=vram, ram=ram, source=source, offload=offload, context=context
    )
    model = open_model(model_path)
    tokenizer = Tokenizer(model)
    try:  # before the long load
        chat_prompt(tokenizer, [{"role": "user", "content": "Hello"}], system)
    except InputError as error:
        raise InputError(f"Cannot chat with {model_path}. {error.cause}", error.fix) from error

    with generating.start(model, settings, request, draft, tree_size) as started:
        conversation = Conversation(
            started.engine.transformer, tokenizer, sampling, started.speculation, system
        )
        for message in _messages():
            if message == "/clear":
                conversation.clear()
                continue
            try:
                tally = _reply(conversation, tokenizer, message, tokens)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                terminal.note(str(error))
            else:
                terminal.note(tally.summary(started.speculation))


def _messages() -> Iterator[str]:
    from ntbench.cli import terminal

    if sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # gives `input` its line editing
        terminal.note("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit ends.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError(
                f"The input is not {error.encoding.upper()} text.", "Send it as UTF-8."
            ) from error
        message = line.lstrip("\ufeff").strip()
        if message in ("/exit", "/quit"):
            return
        if message:
            yield message


def _reply(
    conversation: "Conversation", tokenizer: "Tokenizer", message: str, most: int | None
) -> generating.Tally:
    from ntbench.cli import terminal

    tally, forgotten = generating.Tally(), conversation.forgotten_turns
    passes = tally.count(conversation.reply(message, most))
    generating.print_text(tokenizer, _until_interrupted(passes) if sys.stdin.isatty() else passes)
    if conversation.forgotten_turns > forgotten:
        terminal.note(
            "The context is full, so the oldest turns were left out. A larger --context keeps more."
        )
    return tally


def _until_interrupted(passes: Iterable[list[int]]) -> Iterator[list[int]]:
    """Ctrl-C ends the reply after the pass that is running. A second one ends the program."""
    interrupted = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, interrupt)
    try:
        for new in passes:
            yield new
            if interrupted:
                return
    finally:
        signal.signal(signal.SIGINT, usual)
