"""Turns text into a prompt that fits the context, or refuses it."""

from ntbench.common.errors import InputError
from ntbench.engine.tokenizer import Tokenizer


class ContextError(InputError):
    """A prompt leaves no room for a new token."""


def encode_prompt(
    tokenizer: Tokenizer, text: str, context: int | None, name: str = "prompt", seam: str = ""
) -> list[int]:
    """`name` is for the message. A text far past the context is refused before all of it is tokenized."""
    limit = _limit(tokenizer, context)
    if tokenizer.surely_exceeds(text.replace(seam, ""), limit):
        raise _overflow(tokenizer, f"The {name} has more than {limit} tokens", limit)
    ids = tokenizer.encode(text, seam=seam)
    check_fits(tokenizer, len(ids), context, name)
    return ids


def check_fits(tokenizer: Tokenizer, tokens: int, context: int | None, name: str = "prompt") -> None:
    if tokens >= (limit := _limit(tokenizer, context)):
        raise _overflow(tokenizer, f"The {name} has {tokens} tokens", limit)


def _limit(tokenizer: Tokenizer, context: int | None) -> int:
    return min(context or tokenizer.model_context, tokenizer.model_context)


def _overflow(tokenizer: Tokenizer, size: str, limit: int) -> ContextError:
    return ContextError(
        f"{size}, and fills the context of {limit}.",
        f"Shorten it, or load the model with a larger --context, of up to {tokenizer.model_context}."
        if limit < tokenizer.model_context
        else f"Shorten it: the model reads at most {limit} tokens.",
    )
