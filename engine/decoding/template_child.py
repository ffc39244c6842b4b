"""The script of the process that renders chat templates: a line of JSON in, and a line out."""

import json
import resource
import signal
import sys
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(maxsize=1)
def _compiled(template: str) -> Template:
    """With the settings and helpers that templates expect from transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return environment.from_string(template)


def _render(template: str, variables: Mapping[str, Any], most_characters: int) -> str:
    pieces, size = [], 0
    for piece in _compiled(template).generate(variables):
        pieces.append(piece)
        size += len(piece)
        if size > most_characters:
            raise ValueError(f"its output is over the limit of {most_characters} characters")
    return "".join(pieces)


def _serve(most_characters: int, memory_bytes: int, cpu_s: int) -> None:
    _, inherited = resource.getrlimit(resource.RLIMIT_DATA)
    lowest = memory_bytes if inherited == resource.RLIM_INFINITY else min(memory_bytes, inherited)
    resource.setrlimit(resource.RLIMIT_DATA, (lowest, lowest))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # the kernel kills the process when it runs out
        try:
            template, variables = json.loads(line)
            answer = [_render(template, variables, most_characters), "", ""]
        except Exception as error:  # a template can raise anything
            answer = ["", type(error).__name__, str(error)[:most_characters]]
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
