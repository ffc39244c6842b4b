"""`ntbench chat`: talk with a model in its own chat format."""

import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import Annotated

from ntbench.cli import options
from ntbench.cli.options import value
from ntbench.cli.text_output import Tally, print_reply
from ntbench.common.errors import InputError
from ntbench.engine.settings import CHAT_CONTEXT, Sampling


@options.with_groups
def command(
    model_path: options.Model,
    system: Annotated[str | None, value("TEXT", "The system message.")] = None,
    tokens: Annotated[
        int | None, value("TOKENS", "The most tokens in a reply.", "--tokens", "-n", min=1)
    ] = None,
    sampling_options: options.SamplingOptions = options.SamplingOptions(temperature=0.7, min_p=0.05),
    engine_options: options.EngineOptions = options.EngineOptions(context=CHAT_CONTEXT),
) -> None:
    """Talk with a model. Each line of input is a message; /clear starts afresh and /exit ends."""
    from ntbench.cli import loading, terminal
    from ntbench.engine.decoding.chat import Conversation
    from ntbench.engine.models import open_model
    from ntbench.engine.tokenizer import Tokenizer

    sampling, settings = Sampling.seeded(**vars(sampling_options)), options.settings(**vars(engine_options))
    model = open_model(model_path)
    tokenizer = Tokenizer(model)
    try:  # before the long load
        Conversation(tokenizer, sys.maxsize, system).ask("Hello")
    except InputError as error:
        raise InputError(f"Cannot chat with {model_path}. {error.cause}", error.fix) from error

    with loading.load(model, settings, tokenizer) as llm:
        conversation = Conversation(tokenizer, llm.context, system)
        for message in _messages():
            if message == "/clear":
                conversation.clear()
                continue
            tally, forgotten = Tally(), conversation.forgotten_turns
            try:
                prompt_ids = conversation.ask(message)
                with closing(llm.passes(prompt_ids, tokens, sampling)) as passes:
                    print_reply(conversation.read(_until_interrupted(tally.count(passes))))
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                terminal.note(str(error))
                continue
            if llm.fills_context(prompt_ids, tally.token_ids):
                terminal.note(f"The reply was cut short at the end of the context of {llm.context} tokens.")
            if conversation.forgotten_turns > forgotten:
                terminal.note(
                    "The context is full, so the oldest turns were left out. A larger --context keeps more."
                )
            terminal.note(tally.summary(llm.mean_tree_size))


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


def _until_interrupted(passes: Iterable[list[int]]) -> Iterator[list[int]]:
    """In a terminal, Ctrl-C ends the reply after the pass that is running. A second one ends the program."""
    if not sys.stdin.isatty():
        yield from passes
        return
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
