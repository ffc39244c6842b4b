"""Generates tokens, a pass at a time."""

from collections.abc import Collection, Iterator, Sequence

from ntbench.common.errors import InputError
from ntbench.engine.decoding.sampler import GREEDY, Sampling, sample
from ntbench.engine.decoding.speculative.speculation import Speculation
from ntbench.engine.models.transformer import Transformer


def generate(
    transformer: Transformer,
    prompt_ids: Sequence[int],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    stop_tokens: Collection[int] = (),
    speculation: Speculation | None = None,
    cached: int = 0,
) -> Iterator[list[int]]:
    """Yield each pass's new tokens. The first yield is the one token that follows the prompt.

    A stop token is yielded and ends the text. The cache's first `cached` rows already hold the start of
    the prompt. After each yield the cache holds all of the text but its last token.
    """
    _check_request(len(prompt_ids), max_tokens, transformer.context)
    tokens = list(prompt_ids)
    end = len(tokens) + max_tokens
    cached = min(cached, len(tokens) - 1)
    transformer.keep(cached)
    new = [sample(transformer.feed(tokens[cached:]), tokens, sampling)]
    if speculation:
        speculation.start(tokens, cached)
    while True:
        stop = next((index for index, token in enumerate(new) if token in stop_tokens), len(new))
        tokens += new[: stop + 1]
        transformer.keep(len(tokens) - 1)
        yield new[: stop + 1]
        if stop < len(new) or len(tokens) == end:
            return
        if speculation:
            new = speculation.advance(transformer, tokens, end - len(tokens), sampling)
        else:
            new = [sample(transformer.feed(tokens[-1:]), tokens, sampling)]


def _check_request(prompt_tokens: int, max_tokens: int, context: int) -> None:
    if not prompt_tokens:
        raise InputError("The prompt is empty.", "Give the model some text to continue.")
    if max_tokens < 1:
        raise InputError(f"Cannot generate {max_tokens} tokens.", "Ask for at least 1.")
    if prompt_tokens + max_tokens > context:
        raise InputError(
            f"{prompt_tokens} tokens of prompt and {max_tokens} new ones overflow the context of {context}.",
            "Shorten the prompt, ask for fewer tokens or give a larger --context.",
        )
