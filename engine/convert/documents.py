"""The JSON files of a Hugging Face model."""

import json
from pathlib import Path

from ntbench.common.sizes import MIB
from ntbench.engine.gguf.fields import Fields, check_limit, damaged
from ntbench.engine.gguf.header import reading

MAX_JSON_BYTES = 48 * MIB  # the largest tokenizer.json of these families has 17 MB


def read_document(path: Path, *, optional: bool = False) -> Fields:
    if optional and not path.exists():
        return Fields(path, {})
    with reading(path) as file:
        check_limit(path, path.stat().st_size, MAX_JSON_BYTES, "bytes of JSON")
        return parse_document(path, file.readall())


def parse_document(path: Path, content: bytes) -> Fields:
    try:
        values = json.loads(content)  # which detects UTF-8, UTF-16 and UTF-32, with or without a BOM
    except json.JSONDecodeError as error:
        raise damaged(path, f"line {error.lineno} is not JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not JSON that can be read") from error
    if not isinstance(values, dict):
        raise damaged(path, "it holds no JSON object")
    return Fields(path, values)
