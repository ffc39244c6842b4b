"""What a reply is made of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Tool = Mapping[str, Any]
"""As OpenAI's API and chat templates describe one: {"type": "function", "function": {"name": ...}}."""


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


Part = Thought | Answer | ToolCall


def joined(parts: Iterable[Part], kind: type[Thought] | type[Answer]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))
