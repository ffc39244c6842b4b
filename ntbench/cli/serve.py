"""`ntbench serve`: answer OpenAI's API over HTTP."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from ntbench.arguments import read_chat_template
from ntbench.cli import options
from ntbench.cli.options import value
from ntbench.common.errors import UnavailableError
from ntbench.engine.settings import CHAT_CONTEXT, Sampling

if TYPE_CHECKING:
    from ntbench.server.errors import ApiError
    from ntbench.server.jobs import Outcome


@options.with_groups
def command(
    model_path: options.Model,
    host: Annotated[
        str, value("ADDRESS", "Where to listen. Beyond this machine, it needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, value("N", "0 takes a free port.", min=0, max=65535)] = 8080,
    api_key: Annotated[
        str | None, value("KEY", "The key that clients must send.", envvar="NTBENCH_API_KEY")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, value("ORIGIN", "Let web pages from here call the server. Repeat it for more.")
    ] = None,
    queue: Annotated[
        int, value("N", "The requests that may wait. One more gets a 429.", min=0, max=256)
    ] = 16,
    chat_template: options.ChatTemplate = None,
    sampling_options: options.SamplingOptions = options.SamplingOptions(temperature=1.0),
    engine_options: options.EngineOptions = options.EngineOptions(context=CHAT_CONTEXT),
) -> None:
    """Serve a model through OpenAI's API. The sampling options are for requests that give none."""
    from ntbench.cli import loading, terminal
    from ntbench.common.text import printable
    from ntbench.engine.decoding.chat import ChatFormat
    from ntbench.engine.models import open_model
    from ntbench.engine.tokenizer import Tokenizer

    try:
        from ntbench.server.access import Access
        from ntbench.server.running import serving
    except ImportError as error:
        raise UnavailableError(
            f"The server needs a package that is not installed: {error}.",
            "Run `scripts/ntbench serve`, or `pip install '.[server]'` in ntbench's folder.",
        ) from error

    Sampling.seeded(**vars(sampling_options))  # all that can be refused is, before the long load
    settings, template = options.settings(**vars(engine_options)), read_chat_template(chat_template)
    access = Access(api_key, tuple(origin.lower().rstrip("/") for origin in allow_origin or ()))
    with closing(access.listen(host, port)) as listener:
        model = open_model(model_path)
        tokenizer = Tokenizer(model)
        if template or tokenizer.chat_template:
            ChatFormat(tokenizer, template).prompt([{"role": "user", "content": "Hello"}])
        else:
            terminal.note(
                "The model has no chat template, so only /v1/completions works. See --chat-template."
            )
        with loading.load(model, settings, tokenizer) as llm:
            llm.chat_template = template
            with serving(llm, listener, access, vars(sampling_options), queue, _report) as jobs:
                address, port = listener.getsockname()[:2]
                url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
                name = printable(model.name)
                terminal.note(f"Serving {name} at {url}, with a context of {llm.context}. Ctrl-C stops it.")
                jobs.work()


def _report(ending: "Outcome | ApiError") -> None:
    from ntbench.cli import terminal

    if isinstance(ending, Exception):
        terminal.note(str(ending))
        return
    reason = "the context is full" if ending.context_full else ending.finish_reason
    terminal.note(
        f"[{ending.prompt_tokens} tokens of prompt, {ending.cached_tokens} of them reused, "
        f"and {ending.completion_tokens} new in {ending.elapsed_s:.2f} s: {reason}]"
    )
