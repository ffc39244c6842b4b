"""Generates tokens, a pass at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from ntbench.common.errors import InputError
from ntbench.engine.decoding.sampler import next_token, sample
from ntbench.engine.decoding.speculative.speculation import Speculation
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import GREEDY, Sampling


def generate(
    sequence: TokenSequence,
    prompt_ids: Sequence[int],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    stop_tokens: Collection[int] = (),
    speculation: Speculation | None = None,
    cancelled: Callable[[], bool] = bool,
) -> Iterator[list[int]]:
    """Yield each pass's new tokens. The first yield is the one token that follows the prompt.

    A stop token is yielded and ends the text. After each yield the sequence has all tokens but the last.
    `cancelled` is asked before each pass, those over the prompt too, and ends the text there.
    """
    _check_request(len(prompt_ids), max_tokens, sequence.context)
    tokens = list(prompt_ids)
    sampling = replace(sampling, prompt_tokens=len(tokens))
    end = len(tokens) + max_tokens
    if cancelled():
        return
    for logits in sequence.prefill_passes(tokens):  # noqa: B007
        if speculation:
            speculation.start(tokens[: len(sequence.tokens)])
        if len(sequence.tokens) < len(tokens) and cancelled():
            return
    new = [sample(logits, tokens, sampling)]
    while True:
        stop = next((index for index, token in enumerate(new) if token in stop_tokens), len(new))
        tokens += new[: stop + 1]
        sequence.truncate(len(tokens) - 1)
        yield new[: stop + 1]
        if stop < len(new) or len(tokens) == end or cancelled():
            return
        if speculation:
            new = speculation.advance(sequence, tokens, end - len(tokens), sampling)
        else:
            new = [next_token(sequence, tokens, sampling)]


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
