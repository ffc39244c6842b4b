"""The two ways in which Qwen writes a tool call: as JSON, and in Qwen3-Coder's tags."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ntbench.engine.decoding.replies.parts import Tool, ToolCall

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # the template prints values with `string`


def parse_call(body: str, tools: Sequence[Tool]) -> ToolCall | None:
    if function := _FUNCTION.fullmatch(body.strip()):
        return _tagged_call(function[1], function[2].strip(), tools)
    call = _json_value(body)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    return _call(call["name"], _json_value(arguments) if isinstance(arguments, str) else arguments)


def json_call(name: str, arguments: str) -> ToolCall | None:
    return _call(name, _json_value(arguments))


def _call(name: str, arguments: object) -> ToolCall | None:
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False)) if isinstance(arguments, dict) else None


def _json_value(text: str) -> Any:
    """The text itself, if it is not JSON."""
    try:
        value = json.loads(text, strict=False)  # models leave newlines in strings
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    return value


def _tagged_call(name: str, body: str, tools: Sequence[Tool]) -> ToolCall | None:
    function = next((tool["function"] for tool in tools if tool["function"]["name"] == name), None)
    schemas = _member(_member(function, "parameters"), "properties")
    arguments, at = {}, 0
    while at < len(body):
        if not (parameter := _PARAMETER.match(body, at)):
            return None
        arguments[parameter[1]] = _typed(parameter[2], _types(_member(schemas, parameter[1])))
        at = parameter.end()
    return _call(name, arguments)


def _member(schema: object, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _types(schema: object) -> list[object]:
    choices = _member(schema, "anyOf") or _member(schema, "oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in _types(choice)]
    kind = _member(schema, "type")
    return kind if isinstance(kind, list) else [kind]


def _typed(text: str, types: Sequence[object]) -> Any:
    """The tags do not tell 7 from "7": only the tool's schema does."""
    value = _PYTHON_WORDS.get(text.strip(), _json_value(text))
    return text if "string" in types and not (value is None and "null" in types) else value
