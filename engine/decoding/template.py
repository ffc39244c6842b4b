"""Renders a model's chat template, which is a stranger's program.

Jinja's sandbox keeps a template away from Python's internals, but not from looping for ever or filling
the memory. So it runs in a child process under the kernel's limits. One child serves every render.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ntbench.common.errors import InputError
from ntbench.common.sizes import MIB, format_size
from ntbench.common.text import printable

MAX_TEMPLATE_CHARACTERS = 256 * 1024
MAX_OUTPUT_CHARACTERS = 4 * MIB
MAX_MEMORY_BYTES = 256 * MIB
MAX_CPU_S = 2
_MAX_REASON_CHARACTERS = 300


class _Sandbox:
    """The child, which starts at the first request and again after a limit has killed it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> Any:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self.stop()
                self._child = _start_child()
            child, answer = self._child, b""
            assert child.stdin and child.stdout
            try:
                with suppress(BrokenPipeError):
                    child.stdin.write(request + b"\n")
                    child.stdin.flush()
                    answer = child.stdout.readline()
            finally:
                if not answer.endswith(b"\n"):  # also after Ctrl-C, whose answer must not reach the next
                    self.stop()
            if self._child:
                return json.loads(answer)
        if child.returncode == -signal.SIGPROF:
            raise _refusal(f"it ran past the limit of {MAX_CPU_S} s")
        raise _refusal(f"its process ended with status {child.returncode}")

    def stop(self) -> None:
        with self._lock:
            child, self._child = self._child, None
            if child:
                with suppress(BrokenPipeError), child:
                    child.kill()


def _start_child() -> "subprocess.Popen[bytes]":
    script = Path(__file__).with_name("template_child.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, *map(str, (MAX_OUTPUT_CHARACTERS, MAX_MEMORY_BYTES, MAX_CPU_S))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C at the terminal is for the parent
    )


_sandbox = _Sandbox()
stop_sandbox = _sandbox.stop
atexit.register(stop_sandbox)
os.register_at_fork(after_in_child=_sandbox.forget)


def render(template: str, variables: Mapping[str, Any]) -> str:
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise _refusal(f"it is over the limit of {MAX_TEMPLATE_CHARACTERS} characters")
    try:
        request = json.dumps([template, variables]).encode()
    except TypeError as error:
        raise InputError(
            f"A chat template cannot take that value: {error}.", "Give only what JSON can hold."
        ) from error
    text, failure, words = _sandbox.ask(request)
    if failure == "MemoryError":
        raise _refusal(f"it needs more than the limit of {format_size(MAX_MEMORY_BYTES)}")
    if failure:
        raise _refusal(printable((words or failure)[:_MAX_REASON_CHARACTERS].rstrip("."), " ", keep=""))
    return str(text)


def _refusal(reason: str) -> InputError:
    return InputError(
        f"The model's chat template failed: {reason}.",
        "Check the messages and their roles, or give another --chat-template.",
    )
