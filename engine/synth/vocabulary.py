"""A made-up byte-level vocabulary of any size, with Llama 3's special tokens."""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from ntbench.engine.tokenizer.vocabulary import BYTE_LETTERS, CHAT_TEMPLATE, TokenType, vocabulary_metadata

_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
_SPECIAL = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|end_of_text|>", "<|eot_id|>")
STOP_TOKENS = 2  # the last of the vocabulary
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message['role'] }}<|end_header_id|>\n\n{{ message['content'] }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def synthetic_vocabulary(size: int) -> dict[str, Any]:
    """Every byte, then short runs of letters, then the special tokens."""
    ordinary = size - len(_SPECIAL)
    words = list(islice(_words(), ordinary - len(BYTE_LETTERS)))
    metadata = vocabulary_metadata(
        "gpt2",
        [*BYTE_LETTERS, *words, *_SPECIAL],
        [TokenType.NORMAL] * ordinary + [TokenType.CONTROL] * len(_SPECIAL),
        pre="llama-bpe",
        merges=[f"{word[:-1]} {word[-1]}" for word in words],
        bos_token_id=ordinary,
        eos_token_id=size - 1,
        add_bos_token=True,
    )
    return metadata | {CHAT_TEMPLATE: _TEMPLATE}


def _words() -> Iterator[str]:
    for length in range(1, 5):
        yield from map("".join, product(BYTE_LETTERS[ord(" ")] + _LETTERS, *[_LETTERS] * length))
