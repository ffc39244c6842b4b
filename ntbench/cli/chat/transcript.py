"""Saves a conversation."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ntbench.common.errors import InputError
from ntbench.common.files import write_atomically
from ntbench.engine.decoding.chat import Message


class Transcript:
    """It replaces only the files that it wrote itself."""

    def __init__(self) -> None:
        self._path = Path(time.strftime("chat-%Y-%m-%d-%H%M%S.md"))
        self._written: set[str] = set()

    def save(self, messages: Sequence[Message], name: str) -> Path:
        """Without a name, to the same file as before."""
        if all(message["role"] == "system" for message in messages):
            raise InputError("There is nothing to save.", "Send a message first.")
        if not name.isprintable():
            raise InputError(f"{name!r} is not a file's name.", "Use printable characters.")
        path = Path(os.path.expanduser(name.strip("'\""))) if name else self._path  # noqa: PTH111 (never raises)
        if os.path.lexists(path) and os.path.realpath(path) not in self._written:
            raise InputError(f"{path} exists already.", "Give another name.")
        text = _as_json(messages) if path.suffix.lower() == ".json" else _as_markdown(messages)
        write_atomically(path, text.encode(errors="replace"))
        self._path = path
        self._written.add(os.path.realpath(path))
        return path


def _as_json(messages: Sequence[Message]) -> str:
    return json.dumps(messages, indent=2, ensure_ascii=False) + "\n"


def _as_markdown(messages: Sequence[Message]) -> str:
    blocks = []
    for message in messages:
        thought = "\n".join(f"> {line}" for line in message.get("reasoning_content", "").splitlines())
        blocks += [f"## {message['role'].capitalize()}", thought, message["content"]]
    return "\n\n".join(filter(None, blocks)) + "\n"
