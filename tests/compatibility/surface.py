"""Lists what users can see of the ntbench that is imported, as one fact a line.

A fact says that something works, so an addition only adds lines, and a removal, a new name or a new default
takes one away. To freeze a release, run this in its checkout, and never write that file again:

    python -m tests.compatibility.surface > tests/compatibility/surface-COMMIT.json
"""

import csv
import dataclasses
import inspect
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import typer
from typer.testing import CliRunner

import ntbench
from ntbench.cli.commands import app
from tests.models import tiny_model

TESTS = Path(__file__).parents[1]
RESULT = TESTS / "reports" / "result-v1.json"
SNAPSHOT = TESTS / "hostprep" / "samples" / "snapshot-v1.json"
# What an option accepts of these shows its type and its range.
VALUES = ("-1", "0", "0.5", "1", "256", "100000", "text")
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def commands(folder):
    group = typer.main.get_command(app)
    for name, command in {"ntbench": group, **group.commands}.items():
        yield name
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield from _needs(name, sum(one.required for one in command.params))
        for position, argument in enumerate(arguments, 1):
            yield from _parameter(f"{name} argument {position}", command, argument)
        for option in (one for one in command.params if one not in arguments):
            for spelling in option.opts + option.secondary_opts:
                yield f"{name} {option.opts[0]} is spelled {spelling}"
            yield from _parameter(f"{name} {option.opts[0]}", command, option)


def _needs(name, required):
    return (f"{name} needs no more than {count} given" for count in range(required, 4))


def _parameter(name, command, parameter):
    if parameter.multiple or parameter.nargs == -1:
        yield f"{name} can be repeated"
    if not parameter.required:
        yield f"{name} defaults to {parameter.default}"
    if getattr(parameter, "is_flag", False):
        yield f"{name} is a flag"
        return
    yield f"{name} takes a value"
    context = typer.Context(command)
    listed = re.search(r"[\w-]+(\|[\w-]+)+", parameter.get_help_record(context)[0])
    choices = listed[0].split("|") if listed else []
    for value in *VALUES, *choices, *map(str.upper, choices):
        with suppress(typer.BadParameter):
            parameter.process_value(
                context, [value] if parameter.multiple or parameter.nargs == -1 else value
            )
            yield f"{name} accepts {value}"


def _invoke(*words):
    result = CliRunner().invoke(
        app, list(map(str, words)), env={"CUDA_VISIBLE_DEVICES": ""}, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def printed_json(folder):
    """Between them, these invocations give a value to every field that has one without a GPU."""
    model = tiny_model(folder / "tiny.gguf", layers=8, metadata={"ntbench.synthetic": None})
    run = ("run", model, "--backend", "cpu", "--threads", 1, "-p", "Hello", "-n", 4)
    on_a_card = ("plan", model, "--ram", "2M", "--vram")
    reserved_bytes = json.loads(_invoke(*on_a_card, "24G", "--json"))["reserved_vram_bytes"]
    for words in (
        run,
        (*run, "--temperature", 1, "--skip", 0.25, "--draft", "lookup", "--tree-size", 4),
        ("plan", model, "--backend", "cpu", "--ram", "2M"),
        (*on_a_card, f"{reserved_bytes // 2**20 + 3}M"),
        ("doctor", "--snapshot", SNAPSHOT),
    ):
        yield from fields_of(json.loads(_invoke(*words, "--json")), f"{words[0]} --json: ")


def fields_of(value, path):
    yield path
    if value is not None:
        yield f"{path} is {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, child in value.items():
            yield from fields_of(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from fields_of(child, f"{path}[]")


def result_fields(folder):
    """The keys of result.json, and the attributes of a `Result`."""
    for name, by_alias in ("result.json: ", True), ("Result", False):
        schema = ntbench.Result.model_json_schema(by_alias=by_alias)
        for fact in _schema_facts(schema, name, schema["$defs"]):
            if by_alias or " " not in fact:
                yield fact


def _schema_facts(schema, path, definitions):
    yield path
    if "$ref" in schema:
        yield from _schema_facts(definitions[schema["$ref"].rpartition("/")[2]], path, definitions)
    if "type" in schema:
        yield f"{path} can be {schema['type']}"
    if "default" in schema and not isinstance(schema["default"], dict):  # a record's fields have their own
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    yield from (f"{path} can be {json.dumps(value)}" for value in schema.get("enum", ()))
    yield from (f"{path} can have the key {key}" for key in schema.get("propertyNames", {}).get("enum", ()))
    for alternative in schema.get("anyOf", ()):
        yield from _schema_facts(alternative, path, definitions)
    if "items" in schema:
        yield from _schema_facts(schema["items"], f"{path}[]", definitions)
    for key, child in schema.get("properties", {}).items():
        yield from _schema_facts(child, f"{path}.{key}", definitions)


def csv_columns(folder):
    """With their positions, by which a spreadsheet refers to them."""
    _invoke("report", RESULT, "-o", folder / "table.csv")
    header = next(csv.reader((folder / "table.csv").read_text("utf-8-sig").splitlines()))
    return (f"column {position} is {name}" for position, name in enumerate(header, 1))


def python_names(folder):
    for name in ntbench.__all__:
        yield name
        value = getattr(ntbench, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from _signature(name, value)
        if dataclasses.is_dataclass(value):
            yield from (f"{name} has the field {field.name}" for field in dataclasses.fields(value))
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from _signature(name, value)
            yield from (f"{name} is caught as {base.__name__}" for base in value.__mro__[:-2])
            yield from (f"{name} has the attribute {key}" for key in vars(value("cause", "fix")))
            yield f"{name} has the exit code {value.exit_code}"


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    yield from _needs(name, sum(one.default is one.empty for one in named))
    for position, one in enumerate(parameters, 1):
        if one.kind is one.VAR_POSITIONAL:
            yield f"{name} takes any number of arguments from position {position}"
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {one.name} at position {position}"
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            yield f"{name} takes {one.name} by keyword"
        if one.default is not one.empty:
            yield f"{name}: {one.name} defaults to {one.default!r}"


PARTS = {part.__name__: part for part in (commands, printed_json, result_fields, csv_columns, python_names)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        facts = {name: list(dict.fromkeys(part(Path(scratch)))) for name, part in PARTS.items()}
    print(json.dumps(facts, indent=1))
