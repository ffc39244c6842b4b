"""Reads safetensors files, some rows at a time.

The `safetensors` package (0.8) keeps a whole tensor in memory to slice it, needs ml_dtypes for BF16, and
gives a truncated file the same error as one with trailing bytes, which is accepted here.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.engine.convert.documents import MAX_JSON_BYTES, parse_document, read_document
from ntbench.engine.gguf.fields import Fields, damaged, shown, unsupported
from ntbench.engine.gguf.header import MAX_DIMENSIONS, reading, truncated

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_ELEMENTS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    element: str
    dimensions: tuple[int, ...]
    offset: int

    def read_rows(self, first: int, count: int) -> NDArray[np.float32]:
        element, columns = np.dtype(_ELEMENTS[self.element]), self.dimensions[-1]
        row_bytes = columns * element.itemsize
        with reading(self.path) as file:
            content = os.pread(file.fileno(), count * row_bytes, self.offset + first * row_bytes)
        if len(content) < count * row_bytes:
            raise truncated(self.path, "it shrank while it was being read")
        values = np.frombuffer(content, element).reshape(count, columns)
        if self.element == "BF16":
            return (values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return values.astype(np.float32)


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there yet."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = read_document(folder / INDEX_FILE).section("weight_map")
    names = sorted({index.text(tensor) for tensor in index.values})
    for name in names:
        if "/" in name or not name.isprintable():
            raise damaged(index.path, f"it names the file {shown(name)}, which is not in its folder")
    return names


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    names = weight_files(folder)
    if names == [SINGLE_FILE] and not os.path.lexists(folder / SINGLE_FILE):
        raise InputError(
            f"The folder {folder} has neither {SINGLE_FILE} nor {INDEX_FILE}.",
            "Only safetensors can be imported, not PyTorch's .bin files.",
        )
    return {tensor.name: tensor for name in names for tensor in _read_table(folder / name)}


def _read_table(path: Path) -> list[StoredTensor]:
    with reading(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= MAX_JSON_BYTES:
            raise InputError(
                f"{path} is not a safetensors file.", "Download it again; in a Git clone, run `git lfs pull`."
            )
        text = file.read(length)
        file_bytes = file.seek(0, os.SEEK_END)
    if len(text) < length:
        raise truncated(path, "it ends inside its header")
    table = parse_document(path, text)
    names = [name for name in table.values if name != "__metadata__"]
    return [_stored(name, table.section(name), 8 + length, file_bytes) for name in names]


def _stored(name: str, entry: Fields, data_start: int, file_bytes: int) -> StoredTensor:
    element, dimensions, span = entry.text("dtype"), entry.integers("shape"), entry.integers("data_offsets")
    if element not in _ELEMENTS:
        fix = "Import the model's unquantized release, in F32, F16 or BF16."
        raise unsupported(entry.path, f"the type {shown(element)} (in {shown(name)})", fix)
    element_bytes = np.dtype(_ELEMENTS[element]).itemsize
    if (
        len(span) != 2
        or len(dimensions) > MAX_DIMENSIONS
        or span[1] - span[0] != math.prod(dimensions) * element_bytes
    ):
        raise damaged(entry.path, f"the size of the tensor {shown(name)} does not fit its shape")
    if data_start + span[1] > file_bytes:
        raise truncated(entry.path, f"it has {file_bytes:,} bytes, and {shown(name)} lies past its end")
    return StoredTensor(entry.path, name, element, tuple(dimensions), data_start + span[0])
