"""Text to tokens and back, with the vocabulary in the model's file and llama.cpp's rules."""

import codecs
from collections.abc import Iterable, Iterator
from functools import cached_property

from ntbench.common.errors import InputError
from ntbench.engine.gguf.fields import Fields, shown, unsupported
from ntbench.engine.models import Model
from ntbench.engine.tokenizer.byte_level import ByteLevel
from ntbench.engine.tokenizer.sentencepiece import SentencePiece
from ntbench.engine.tokenizer.vocabulary import CHAT_TEMPLATE, PREFIX, TokenType, Vocabulary

_SCHEMES: dict[str, type[ByteLevel | SentencePiece]] = {"gpt2": ByteLevel, "llama": SentencePiece}
# A file names one end token, and its chat format often ends a turn with another.
_END_TEXTS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_SILENT_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)


class Tokenizer:
    def __init__(self, model: Model) -> None:
        kind = Fields(model.paths[0], model.metadata, PREFIX).text("model")
        if kind not in _SCHEMES:
            raise unsupported(model.paths[0], f"the tokenizer {shown(kind)}")
        self._vocabulary = vocabulary = Vocabulary(model)
        self._scheme = _SCHEMES[kind](vocabulary)
        self.bos_id = vocabulary.token("bos_token_id")
        self.eos_id = vocabulary.token("eos_token_id")
        self._adds_bos = vocabulary.fields.flag("add_bos_token", self._scheme.adds_bos)
        self.chat_template = Fields(model.paths[0], model.metadata).text(CHAT_TEMPLATE, "") or None

        ends = [vocabulary.ids[text] for text in _END_TEXTS if text in vocabulary.ids]
        for token in ends:
            vocabulary.types[token] = TokenType.CONTROL  # some converters left them ordinary
        named = (self.eos_id, vocabulary.token("eot_token_id"), vocabulary.token("eom_token_id"))
        self.stop_ids = frozenset(token for token in (*named, *ends) if token is not None)

    def encode(self, text: str, *, bos: bool = True, special: bool = True) -> list[int]:
        """`bos` adds the start token if the file asks for one. `special` reads control tokens in the text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Character {error.start + 1} of the text is not valid UTF-8.", "Remove it."
            ) from error
        ids = [self.bos_id] if bos and self._adds_bos and self.bos_id is not None else []
        for part in self._split_at_special_tokens(text, special):
            ids += [part] if isinstance(part, int) else self._scheme.encode(part)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `ids` add to what came before, so a leading space stays."""
        return b"".join(map(self.token_bytes, ids)).decode("utf-8", "replace")

    def decode_stream(self, passes: Iterable[Iterable[int]]) -> Iterator[str]:
        """The text of tokens as they come. The bytes of a character are held back until it is whole."""
        chunks = (b"".join(map(self.token_bytes, ids)) for ids in passes)
        return codecs.iterdecode(chunks, "utf-8", "replace")

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the output, which may be part of a character. Control tokens add nothing."""
        kind = self._vocabulary.types[token]
        if kind in _SILENT_TYPES:
            return b""
        if kind == TokenType.USER_DEFINED:
            return self.token_text(token).encode()
        return self._scheme.token_bytes(token)

    def token_text(self, token: int | None) -> str:
        """The token as the file spells it, such as "<|im_end|>"; empty for None."""
        return "" if token is None else self._vocabulary.tokens[token]

    @cached_property
    def _special_ids(self) -> list[int]:
        tokens, types = self._vocabulary.tokens, self._vocabulary.types
        ids = [token for token, kind in enumerate(types) if kind in _SPECIAL_TYPES and tokens[token]]
        return sorted(ids, key=lambda token: -len(tokens[token].encode()))

    def _split_at_special_tokens(self, text: str, control: bool) -> list[str | int]:
        parts: list[str | int] = [text]
        for token in self._special_ids:
            spelling = self._vocabulary.tokens[token]
            if spelling in text and (control or self._vocabulary.types[token] == TokenType.USER_DEFINED):
                parts = [piece for part in parts for piece in _split(part, spelling, token)]
        return [part for part in parts if part != ""]


def _split(part: str | int, spelling: str, token: int) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    return [piece for between in part.split(spelling) for piece in (token, between)][1:]


def vocabulary_difference(first: Model, second: Model) -> str | None:
    """Say how two models' ids differ in meaning, or return None if one can draft for the other.

    Sizes of one family may pad the vocabulary to different lengths, and name its control tokens differently.
    """
    ours, theirs = Vocabulary(first), Vocabulary(second)
    for token, (left, right) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
        if left != right and TokenType.NORMAL in (ours.types[token], theirs.types[token]):
            return f"token {token} is {shown(left)} in one and {shown(right)} in the other"
    shorter, longer = sorted((ours.types, theirs.types), key=len)
    if TokenType.NORMAL in longer[len(shorter) :]:
        return f"one has {len(ours.tokens)} tokens and the other {len(theirs.tokens)}"
    return None
