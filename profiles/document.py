"""YAML as nodes that know their line. Scalars stay text, so `no`, `010` and `1:30` mean what they show."""

from collections.abc import Collection
from dataclasses import dataclass

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from ntbench.common.values import quoted, suggestion
from ntbench.profiles.schema import MAX_ALIASES, MAX_DEPTH

_SPACES = str.maketrans("\u00a0\u2007\u202f", "   ")


@dataclass(eq=False)
class LineError(Exception):
    """A fault at one line. The loader adds the file's name."""

    line: int
    cause: str
    fix: str


def line_of(node: Node) -> int:
    return int(node.start_mark.line) + 1


def compose(text: str) -> Node | None:
    # Text pasted from a web page is indented with no-break spaces.
    text = text.translate(_SPACES)
    try:
        _check_limits(text)
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise LineError(line, "it holds a control character.", "Delete that character.") from error
    except (ValueError, OverflowError) as error:
        raise LineError(1, "an escape or a directive is out of range.", "Use single quotes.") from error
    if len(documents) > 1:
        raise LineError(line_of(documents[1]), "a second document begins.", "Keep one profile to a file.")
    return documents[0] if documents else None


def _check_limits(text: str) -> None:
    depth = aliases = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        line = event.start_mark.line + 1 if event.start_mark else 1
        if depth > MAX_DEPTH:
            raise LineError(line, f"the nesting is over the limit of {MAX_DEPTH} levels.", "Flatten it.")
        if aliases > MAX_ALIASES:
            raise LineError(
                line, f"the aliases are over the limit of {MAX_ALIASES}.", "Put shared values at the top."
            )


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> LineError:
    # PyYAML notices an unclosed bracket or quote far below the line that opened it.
    unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    line = mark.line + 1 if mark else 1
    if "\t" in "".join(text.split("\n")[line - 1 : line]):
        return LineError(line, "it holds a tab, which YAML does not allow here.", "Use spaces.")
    cause = ", ".join(filter(None, (error.context, error.problem)))[:200]
    return LineError(line, f"this is not valid YAML: {cause}.", "Check the indentation, quotes and brackets.")


def scalar(node: Node, key: str) -> str:
    if not isinstance(node, ScalarNode):
        raise LineError(line_of(node), f"{key!r} takes a single value.", f"Write it as `{key}: value`.")
    if not node.value.strip():
        raise LineError(line_of(node), f"{key!r} has no value.", "Give one, or delete the line.")
    return str(node.value)


def items(node: Node, key: str) -> list[Node]:
    """The members of a list. A single value is a list of one."""
    if not isinstance(node, SequenceNode):
        return [node]
    if not node.value:
        raise LineError(line_of(node), f"the list {key!r} is empty.", "Give a value, or delete the line.")
    return list(node.value)


def key_name(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise LineError(line_of(node), "a key must be a word.", "Write it as `key: value`.")
    return str(node.value).strip().lower().replace("-", "_").replace(" ", "_")


def fields(node: Node, known: Collection[str], what: str) -> dict[str, Node]:
    """A mapping's values by key, with YAML's `<<` merges applied."""
    found: dict[str, Node] = {}
    # Each mapping is visited once, so that merges can neither loop nor multiply.
    pending, visited = [node], set()
    while pending:
        mapping = pending.pop()
        if id(mapping) not in visited:
            visited.add(id(mapping))
            own = _own_fields(mapping, known, what)
            if "<<" in own:
                pending += reversed(items(own.pop("<<"), "<<"))
            found = own | found
    return found


def _own_fields(mapping: Node, known: Collection[str], what: str) -> dict[str, Node]:
    if not isinstance(mapping, MappingNode):
        raise LineError(
            line_of(mapping),
            f"{what} must be made of `key: value` lines.",
            "Leave a space after each colon. `ntbench profiles quick` prints an example.",
        )
    values: dict[str, Node] = {}
    lines: dict[str, int] = {}
    for key, value in mapping.value:
        name = key_name(key)
        if name in values:
            raise LineError(
                line_of(key),
                f"the key {name!r} is repeated from line {lines[name]}.",
                "Keep one. An axis takes several values as a list, such as [mmap, direct].",
            )
        if name not in known and name != "<<":
            raise LineError(
                line_of(key), f"{quoted(key.value)} is not a key of {what}.", suggestion(name, known, "keys")
            )
        values[name], lines[name] = value, line_of(key)
    return values
