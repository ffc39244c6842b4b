"""The JSON files of a Hugging Face model."""

import json
from pathlib import Path

from ntbench.common.sizes import MIB
from ntbench.common.text import read_text
from ntbench.engine.gguf.fields import Fields, damaged

MAX_JSON_BYTES = 48 * MIB  # the largest tokenizer.json of these families has 17 MB


def read_document(path: Path, *, optional: bool = False) -> Fields:
    if optional and not path.exists():
        return Fields(path, {})
    return parse_document(path, read_text(path, "file", MAX_JSON_BYTES))


def parse_document(path: Path, text: str | bytes) -> Fields:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise damaged(path, f"line {error.lineno} is not JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not JSON that can be read") from error
    if not isinstance(values, dict):
        raise damaged(path, "it holds no JSON object")
    return Fields(path, values)
