"""Turns tokenizer.json and its companions into GGUF's tokenizer keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ntbench.common.errors import InputError
from ntbench.common.sizes import MIB
from ntbench.common.text import read_text
from ntbench.engine.convert.documents import read_document
from ntbench.engine.gguf.fields import Fields, damaged, shown, unsupported
from ntbench.engine.tokenizer.byte_level import DIGIT, GPT2_WORDS, PRE_TOKENIZERS
from ntbench.engine.tokenizer.sentencepiece import BYTE_PIECES, SPACE
from ntbench.engine.tokenizer.vocabulary import CHAT_TEMPLATE, TokenType, vocabulary_metadata

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


def convert_vocabulary(folder: Path, config: Fields, size: int) -> dict[str, Any]:
    description_path, settings_path, template_path, generation_path = (
        folder / name for name in TOKENIZER_FILES
    )
    if not description_path.exists():
        raise InputError(
            f"The folder {folder} has no {description_path.name}.",
            "Copy it from the base model, or save the tokenizer again with a recent transformers.",
        )
    description, settings = read_document(description_path), read_document(settings_path, optional=True)
    model = description.section("model")
    if (kind := model.text("type", "BPE")) != "BPE":
        raise unsupported(description.path, f"a {shown(kind)} tokenizer")
    tokens, types = _tokens(description, settings, size)
    if model.flag("byte_fallback", False):
        scheme, keys = "llama", _sentencepiece_keys(description, tokens, types)
    else:
        scheme = "gpt2"
        keys = {"pre": _pre_tokenizer(description), "merges": list(map(" ".join, _merges(model)))}
    for role, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        keys[f"{key}_token_id"] = _special_id(role, tokens, settings, config)
    ends = _end_ids(len(tokens), config, read_document(generation_path, optional=True))
    if ends - {keys["eos_token_id"]}:
        keys["eos_token_ids"] = np.array(sorted(ends), np.int32)
    keys["add_bos_token"] = keys["bos_token_id"] is not None and _adds_bos(description, settings)
    metadata = vocabulary_metadata(scheme, tokens, types, **keys)
    template = _chat_template(template_path, settings)
    return metadata | {CHAT_TEMPLATE: template} if template else metadata


def _tokens(description: Fields, settings: Fields, size: int) -> tuple[list[str], list[TokenType]]:
    vocabulary = description.section("model").section("vocab")
    entries = [(vocabulary.integer(text, least=0), text, TokenType.NORMAL) for text in vocabulary.values]
    decoder = settings.section("added_tokens_decoder")
    added = [(int(key), decoder.section(key)) for key in decoder.values if key.isdecimal() and len(key) < 10]
    added += [(entry.integer("id", least=0), entry) for entry in description.sections("added_tokens")]
    for token, entry in added:
        kind = TokenType.CONTROL if entry.flag("special", False) else TokenType.USER_DEFINED
        entries.append((token, entry.text("content"), kind))
    tokens, types = [f"[PAD{token}]" for token in range(size)], [TokenType.UNUSED] * size
    for token, text, kind in entries:
        if token < size:
            tokens[token], types[token] = text, kind
        elif kind == TokenType.NORMAL:  # an added token with no embedding, often padding, is left out
            raise damaged(description.path, f"it has the token {token}, and the model only {size} embeddings")
    return tokens, types


def _merges(model: Fields) -> Iterator[list[str]]:
    merges = model.get("merges")
    if not isinstance(merges, list):
        raise model.wrong("merges", "a list")
    for merge in merges:
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if not isinstance(pair, list) or [type(part) for part in pair] != [str, str]:
            raise damaged(model.path, f"the merge {shown(merge)} is not a pair of tokens")
        yield pair


def _steps(description: Fields, stage: str, list_key: str) -> list[Fields]:
    """The steps of one stage of the tokenizer, which may be absent, single or a sequence."""
    step = description.section(stage)
    if step.get("type") == "Sequence":
        return step.sections(list_key)
    return [step] if step.values else []


def _pre_tokenizer(description: Fields) -> str:
    patterns = []
    steps = _steps(description, "pre_tokenizer", "pretokenizers")
    for step in steps:
        kind = step.text("type")
        if kind == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
            patterns.append(step.section("pattern").get("Regex"))
        elif kind == "Digits" and step.get("individual_digits"):
            patterns.append(DIGIT)
        elif kind == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [GPT2_WORDS] if step.flag("use_regex", True) else []
        else:
            raise unsupported(description.path, f"an unknown {shown(kind)} step in its pre-tokenizer")
    for step in _steps(description, "normalizer", "normalizers"):
        if step.text("type") != "NFC":  # GGUF has no place for Qwen's NFC, which leaves most text alone
            raise unsupported(description.path, f"the normalizer {shown(step.text('type'))}")
    whole_words = description.section("model").flag("ignore_merges", False)
    names = [name for name, known in PRE_TOKENIZERS.items() if list(known.patterns) == patterns]
    if not names or steps[-1].get("type") != "ByteLevel":
        raise unsupported(description.path, f"the unknown pre-tokenizer {shown(patterns)}")
    return min(names, key=lambda name: PRE_TOKENIZERS[name].whole_words != whole_words)


def _sentencepiece_keys(description: Fields, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """A piece's score is the rank of the first merge that makes it. Also marks the bytes in `types`."""
    model = description.section("model")
    scores: dict[str, int] = {}
    for left, right in _merges(model):
        scores.setdefault(left + right, -len(scores))
    for token, text in enumerate(tokens):
        if text in BYTE_PIECES:
            types[token] = TokenType.BYTE
        elif text == model.get("unk_token"):
            types[token] = TokenType.UNKNOWN
    steps = _steps(description, "normalizer", "normalizers")
    steps += _steps(description, "pre_tokenizer", "pretokenizers")
    for step in steps:
        if step.text("type") not in ("Prepend", "Replace", "Metaspace"):
            raise unsupported(description.path, f"a {shown(step.text('type'))} step before SentencePiece")
    prefixed = any(
        step.get("prepend") == SPACE
        or (step.get("type") == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps
    )
    return {
        "scores": np.array([scores.get(text, -len(scores)) for text in tokens], np.float32),
        "add_space_prefix": prefixed,
    }


def _special_id(role: str, tokens: list[str], settings: Fields, config: Fields) -> int | None:
    text = settings.get(f"{role}_token")
    text = text.get("content") if isinstance(text, dict) else text
    if text in tokens:
        return tokens.index(text)
    token = config.get(f"{role}_token_id")
    token = token[0] if isinstance(token, list) and token else token
    return token if type(token) is int and 0 <= token < len(tokens) else None


def _end_ids(size: int, *documents: Fields) -> set[int]:
    """transformers stops at any of several, where GGUF's usual key holds one."""
    given = (document.get("eos_token_id") for document in documents)
    ends = (token for one in given for token in (one if isinstance(one, list) else [one]))
    return {token for token in ends if type(token) is int and 0 <= token < size}


def _adds_bos(description: Fields, settings: Fields) -> bool:
    for step in _steps(description, "post_processor", "processors"):
        if template := step.sections("single"):
            return template[0].has("SpecialToken")
    return settings.flag("add_bos_token", False)


def _chat_template(path: Path, settings: Fields) -> str:
    if path.exists():
        return read_text(path, "chat template", MIB)
    if isinstance(settings.get("chat_template"), list):
        named = {entry.text("name"): entry.text("template") for entry in settings.sections("chat_template")}
        return named.get("default", "")
    return settings.text("chat_template", "")
