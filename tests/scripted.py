"""A tiny model whose sampled tokens follow a script, with short templates in Qwen's and gpt-oss's formats."""

import numpy as np

from ntbench.engine.decoding import generate, sampler
from ntbench.engine.tokenizer.special import HARMONY_MARKS
from ntbench.engine.tokenizer.vocabulary import BYTE_LETTERS, CHAT_TEMPLATE, PREFIX, TokenType
from tests.models import tiny_model

QWEN = """\
{% if tools %}<|im_start|>system
Call these in <tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is defined %}<think>{{ '\\n' if enable_thinking else '</think>' }}{% endif %}"""
HARMONY = """\
<|start|>system<|message|>{{ reasoning_effort }}{% for t in tools or [] %} {{ t.function.name }}{% endfor %}
<|end|>{% for m in messages %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}
<|start|>assistant to=functions.{{ call.name }}<|message|>{{ call.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}<|start|>assistant"""
ORDINARY = 260
SPECIAL = {
    QWEN: {
        **dict.fromkeys(("<|im_start|>", "[THINK]", "[/THINK]"), TokenType.CONTROL),
        **dict.fromkeys(("<think>", "</think>", "<tool_call>", "</tool_call>"), TokenType.USER_DEFINED),
        "<|im_end|>": TokenType.CONTROL,
    },
    HARMONY: dict.fromkeys((*HARMONY_MARKS, "<|call|>", "<|return|>"), TokenType.CONTROL),
}


def byte_model(path, special, template=None, **keys):
    """A token for each byte, a few words, and the special ones. The last is the file's end token."""
    tokens = [*BYTE_LETTERS, "ab", "abc", "abcd", "abcde", *special]
    keys = {
        "tokens": tokens,
        "token_type": np.array([TokenType.NORMAL] * ORDINARY + list(special.values()), np.int32),
        "merges": ["a b", "ab c", "abc d", "abcd e"],
        "bos_token_id": None,
        "eos_token_id": len(tokens) - 1,
        **keys,
    }
    metadata = {PREFIX + key: value for key, value in keys.items()} | {CHAT_TEMPLATE: template}
    return tiny_model(path, layers=1, hidden=32, vocabulary=len(tokens), metadata=metadata)


def chat_model(folder, template):
    return byte_model(folder / "scripted.gguf", SPECIAL[template], template)


def script(monkeypatch, tokenizer, *replies):
    """Each generation gives the next reply, then the end token. Returns the prompts, as they come."""
    waiting, prompts, tokens = list(replies), [], []

    def sample(logits, history, sampling):
        if len(history) == sampling.prompt_tokens:
            prompts.append(list(history))
            tokens[:] = [*tokenizer.encode(waiting.pop(0)), tokenizer.eos_id]
        return tokens.pop(0)

    for module in (generate, sampler):
        monkeypatch.setattr(module, "sample", sample)
    return prompts


def spelled(tokenizer, ids):
    """With each special token in brackets, so that it differs from its name typed as text."""
    return "".join(
        f"‹{tokenizer.token_text(token)}›" if token >= ORDINARY else tokenizer.decode([token])
        for token in ids
    )
