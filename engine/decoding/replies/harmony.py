"""Replies in gpt-oss's format, Harmony: a series of messages, whose headers name a channel or a tool.

<|channel|>analysis<|message|>A thought<|end|><|start|>assistant<|channel|>final<|message|>The answer
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from ntbench.engine.decoding.replies.calls import json_call
from ntbench.engine.decoding.replies.parts import Answer, Part, Thought, Tool
from ntbench.engine.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def read_harmony(
    tokenizer: Tokenizer, passes: Iterable[list[int]], prompt_end: str, tools: Sequence[Tool]
) -> Iterator[Part]:
    """Only the tokens count as marks, so a reply can quote their names."""
    tokens = (token for new in passes for token in new)
    header = prompt_end.rpartition("<|start|>")[2]
    begun: set[type] = set()

    def until(mark: str) -> Iterator[str]:
        run = takewhile(lambda token: tokenizer.token_text(token) != mark, tokens)
        return tokenizer.decode_stream([token] for token in run)

    while True:
        if "<|message|>" not in header:
            written = "".join(until("<|message|>"))
            if "<|" not in written and "to=" not in written:  # a reply with no header at all is not lost
                yield from [Answer(written)] if written and not begun else []
                return
            header += written
        body = until("<|end|>")
        if tools and (recipient := _RECIPIENT.search(header)):
            arguments = "".join(body)
            call = json_call(recipient[1], arguments)
            yield from [call or Answer(arguments)] if arguments else []
        else:
            kind: type[Thought] | type[Answer] = Thought if "<|channel|>analysis" in header else Answer
            gap = "\n\n" if kind in begun else ""
            for text in body:
                yield kind(gap + text)
                gap = ""
                begun.add(kind)
        header = ""
