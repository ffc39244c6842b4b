"""Which files of a repository a name stands for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ntbench.common.errors import InputError

DEFAULT_QUANTIZATIONS = ("Q4_K_M", "Q8_0")

_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.+/-]{1,255}))?", re.ASCII)
_FILE = re.compile(r"(.+?)(?:-[0-9]{5}-of-([0-9]{5}))?\.gguf", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q[1-8](?:_[a-z0-9]{1,3})+|B?FP?(?:16|32)|MXFP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_MOST_LISTED = 60


@dataclass(frozen=True)
class HubName:
    repository: str
    tag: str | None = None

    @classmethod
    def parse(cls, model: str | os.PathLike[str]) -> Self | None:
        """None for a path: anything that exists, ends in .gguf or is not plain text of this shape."""
        if not isinstance(model, str) or os.path.lexists(model) or model.lower().endswith(".gguf"):
            return None
        match = _NAME.fullmatch(model)
        return cls(match[1], match[2]) if match else None

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}" if self.tag else self.repository


@dataclass(frozen=True)
class Variant:
    """One model in a repository."""

    stem: str  # its path there, with no shard number or extension
    files: tuple[str, ...]  # in order

    @property
    def quantization(self) -> str:
        found: list[str] = _QUANTIZATION.findall(self.stem)
        return found[-1].upper() if found else ""

    def is_named(self, tag: str) -> bool:
        return tag.upper() in (self.quantization, self.stem.upper())


def variants_in(files: Iterable[str]) -> list[Variant]:
    """A split model counts only if all of its shards are there."""
    shards: dict[tuple[str, int], list[str]] = defaultdict(list)
    for file in sorted(set(files)):
        if (match := _FILE.fullmatch(file)) and not _is_companion(match[1]):
            shards[match[1], int(match[2] or 1)].append(file)
    # Some repositories hold a model both whole and split. The whole one comes last, and wins.
    complete = (key for key in sorted(shards, reverse=True) if len(shards[key]) == key[1])
    by_stem = {stem: Variant(stem, tuple(shards[stem, count])) for stem, count in complete}
    return list(by_stem.values())[::-1]


def _is_companion(stem: str) -> bool:
    """A vision projector or an importance matrix. A model's name may mention the latter, beside its type."""
    return "mmproj" in stem.lower() or ("imatrix" in stem.lower() and not _QUANTIZATION.search(stem))


def choose(name: HubName, variants: Sequence[Variant]) -> Variant:
    if not variants:
        raise InputError(
            f"{name.repository} on the Hugging Face hub holds no GGUF model.",
            f"Name a repository of GGUF files, or convert this one: ntbench import {name.repository} -o FILE",
        )
    for tag in (name.tag,) if name.tag else DEFAULT_QUANTIZATIONS:
        matching = [one for one in variants if one.is_named(tag)]
        matching = matching or [one for one in variants if one.quantization == f"UD-{tag.upper()}"]
        if len(matching) == 1:
            return matching[0]
        if matching:
            raise _listing(f"{name.repository} has {len(matching)} models in {tag}.", name, matching)
    if name.tag:
        raise _listing(f"{name.repository} has no {name.tag}.", name, variants)
    if len(variants) > 1:
        raise _listing(f"{name.repository} has no {' or '.join(DEFAULT_QUANTIZATIONS)}.", name, variants)
    return variants[0]


def _listing(cause: str, name: HubName, variants: Sequence[Variant]) -> InputError:
    quantizations = [one.quantization for one in variants]
    tags = [
        one.quantization if one.quantization and quantizations.count(one.quantization) == 1 else one.stem
        for one in variants[:_MOST_LISTED]
    ]
    more = ", ..." if len(variants) > len(tags) else ""
    return InputError(cause, f"Write {name.repository}:TAG, with one of: {', '.join(tags)}{more}.")
