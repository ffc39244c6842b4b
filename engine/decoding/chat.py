"""Turns messages into a prompt, in the model's own chat format."""

import secrets
from collections.abc import Mapping, Sequence

from ntbench.common.errors import InputError
from ntbench.engine.decoding import template
from ntbench.engine.tokenizer.tokenizer import Tokenizer

Message = Mapping[str, str]
"""A "role" and a "content", as chat templates expect them."""

# Old turns are forgotten until this share of the context is free for the reply.
_REPLY_SHARE = 1 / 4


def chat_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The tokens after which the model replies. A control token's name in a message stays plain text."""
    if tokenizer.chat_template is None:
        raise InputError(
            "The model's file has no chat template.", "Use an instruction-tuned model, or `ntbench run`."
        )
    seam = f"\ue000{secrets.token_hex(8)}\ue000"
    text = template.render(
        tokenizer.chat_template,
        {
            "messages": [
                {**turn, "content": _defused(tokenizer, turn["content"], seam)} for turn in messages
            ],
            "add_generation_prompt": True,
            "bos_token": tokenizer.token_text(tokenizer.bos_id),
            "eos_token": tokenizer.token_text(tokenizer.eos_id),
        },
    )
    ids = [token for part in text.split(seam) for token in tokenizer.encode(part, bos=False)]
    start = tokenizer.encode("")  # the BOS token, which most templates write themselves
    return ids if ids[: len(start)] == start else start + ids


def _defused(tokenizer: Tokenizer, text: str, seam: str) -> str:
    """Put a seam into each control token's name. The two sides of a seam are tokenized apart."""
    for token in set(tokenizer.encode(text)) - set(tokenizer.encode(text, special=False)):
        if not tokenizer.token_bytes(token):
            name = tokenizer.token_text(token)
            text = text.replace(name, name[:1] + seam + name[1:])
    return text


class Conversation:
    """The turns so far. The oldest are forgotten when the context fills up."""

    def __init__(self, tokenizer: Tokenizer, context: int, system: str | None = None) -> None:
        self.forgotten_turns = 0
        self._tokenizer = tokenizer
        self._context = context
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []

    def ask(self, message: str) -> list[int]:
        """Add the user's message, and return the prompt for its reply."""
        turns = [*self._turns, {"role": "user", "content": message}]
        prompt_ids = chat_prompt(self._tokenizer, [*self._system, *turns])
        while len(turns) > 1 and len(prompt_ids) > (1 - _REPLY_SHARE) * self._context:
            turns = turns[2:]
            prompt_ids = chat_prompt(self._tokenizer, [*self._system, *turns])
        if len(prompt_ids) >= self._context:
            raise InputError(
                f"The message's prompt of {len(prompt_ids)} tokens fills the context of {self._context}.",
                "Shorten it, or give a larger --context.",
            )
        self.forgotten_turns += (len(self._turns) + 1 - len(turns)) // 2
        self._turns = [*turns, {"role": "assistant", "content": ""}]
        return prompt_ids

    def set_reply(self, token_ids: Sequence[int]) -> None:
        self._turns[-1] = {"role": "assistant", "content": self._tokenizer.decode(token_ids)}

    def clear(self) -> None:
        self._turns = []
