"""A conversation in the model's own chat format, with the KV cache kept between turns."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import takewhile

from ntbench.common.errors import InputError
from ntbench.engine.decoding import template
from ntbench.engine.decoding.generate import generate
from ntbench.engine.decoding.sampler import Sampling
from ntbench.engine.decoding.speculative.speculation import Speculation
from ntbench.engine.models.transformer import Transformer
from ntbench.engine.tokenizer.tokenizer import Tokenizer

Message = dict[str, str]
"""A "role" and a "content", as chat templates expect them."""

# Old turns are forgotten until this share of the context is free for the reply.
_REPLY_SHARE = 1 / 4


def chat_prompt(tokenizer: Tokenizer, turns: Sequence[Message], system: str | None = None) -> list[int]:
    """The tokens after which the model replies. A control token's name in a message stays plain text."""
    if tokenizer.chat_template is None:
        raise InputError(
            "The model's file has no chat template.", "Use an instruction-tuned model, or `ntbench run`."
        )
    messages = [*([] if system is None else [{"role": "system", "content": system}]), *turns]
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
    def __init__(
        self,
        transformer: Transformer,
        tokenizer: Tokenizer,
        sampling: Sampling,
        speculation: Speculation | None = None,
        system: str | None = None,
    ) -> None:
        self.forgotten_turns = 0
        self._transformer = transformer
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._speculation = speculation
        self._system = system
        self._turns: list[Message] = []
        self._tokens: list[int] = []  # the cache holds the first of these

    def reply(self, message: str, max_tokens: int | None = None) -> Iterator[list[int]]:
        """Yield each pass's tokens. A reply that is left unfinished is remembered as far as it came."""
        prompt_ids = self._add_turn(message)
        pairs = zip(self._tokens[: self._transformer.length], prompt_ids, strict=False)
        cached = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        room = self._transformer.context - len(prompt_ids)
        self._tokens = list(prompt_ids)
        for new in generate(
            self._transformer,
            prompt_ids,
            min(max_tokens or room, room),
            self._sampling,
            self._tokenizer.stop_ids,
            self._speculation,
            cached,
        ):
            self._tokens += new
            self._turns[-1]["content"] = self._tokenizer.decode(self._tokens[len(prompt_ids) :])
            yield new

    def clear(self) -> None:
        self._turns = []

    def _add_turn(self, message: str) -> list[int]:
        context = self._transformer.context
        turns = [*self._turns, {"role": "user", "content": message}]
        prompt_ids = chat_prompt(self._tokenizer, turns, self._system)
        while len(turns) > 1 and len(prompt_ids) > (1 - _REPLY_SHARE) * context:
            turns = turns[2:]
            prompt_ids = chat_prompt(self._tokenizer, turns, self._system)
        if len(prompt_ids) >= context:
            raise InputError(
                f"The message's prompt of {len(prompt_ids)} tokens fills the context of {context}.",
                "Shorten it, or give a larger --context.",
            )
        self.forgotten_turns += (len(self._turns) + 1 - len(turns)) // 2
        self._turns = [*turns, {"role": "assistant", "content": ""}]
        return prompt_ids
