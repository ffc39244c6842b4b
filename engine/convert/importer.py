"""`ntbench import`, from a folder or a hub id to a finished file."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from ntbench.common.errors import InputError
from ntbench.common.files import atomic_file
from ntbench.common.progress import Progress, silent
from ntbench.engine.convert.config import CONFIG_FILE, read_config
from ntbench.engine.convert.documents import read_document
from ntbench.engine.convert.safetensors import stored_tensors
from ntbench.engine.convert.sources import match_tensors
from ntbench.engine.convert.vocabulary import convert_vocabulary
from ntbench.engine.convert.weights import choose_format, encode, has_own_head
from ntbench.engine.gguf.writer import check_destination, general_metadata, lay_out
from ntbench.engine.models.config import ROPE_FACTORS
from ntbench.engine.models.expert_settings import check_alignment
from ntbench.engine.models.registry import tensor_shapes

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)


def import_model(source: str, output: Path, quantization: str, progress: Progress = silent) -> None:
    """Convert a folder or a hub id. `quantization` is "F32", "F16", "Q8_0" or "Q4_0"."""
    check_destination(output)
    if os.path.isdir(source):  # noqa: PTH112 (it never raises)
        folder = Path(source)
        name = _name_of(folder.absolute())
    elif (match := _HUB_ID.fullmatch(source)) and not os.path.lexists(source):
        from ntbench.engine.convert.hub import fetch

        folder, name = fetch(match[1], progress), match[1].partition("/")[2]
    else:
        raise InputError(
            f"{source!r} is neither a folder nor a hub id.",
            f"Name a folder with a {CONFIG_FILE}, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct.",
        )
    _convert(folder, name, output, quantization, progress)


def _name_of(folder: Path) -> str:
    if folder.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def _convert(folder: Path, name: str, output: Path, quantization: str, progress: Progress) -> None:
    document = read_document(folder / CONFIG_FILE)
    config = read_config(document)
    stored = stored_tensors(folder)
    config = replace(config, tied=config.tied and not has_own_head(stored))
    sources = match_tensors(folder, config, stored)
    layout = lay_out(
        config.metadata()
        | general_metadata(name, quantization)
        | convert_vocabulary(folder, document, config.vocabulary),
        {
            tensor: (choose_format(tensor, config, quantization, size), size)
            for tensor, size in tensor_shapes(config).items()
        },
    )
    check_alignment(folder, layout.tensors)
    check_destination(output, layout.file_bytes)
    with atomic_file(output) as file:
        file.write(layout.header)
        for tensor in layout.tensors:
            file.seek(tensor.offset)
            if tensor.name == ROPE_FACTORS:
                file.write(np.array(config.rope_factors, np.float32).tobytes())
                continue
            for rows in sources[tensor.name]:
                for content in encode(rows, tensor, config):
                    file.write(content)
                    progress(f"Writing {output.name}", file.tell(), layout.file_bytes)
        file.truncate(layout.file_bytes)
    progress(f"Writing {output.name}", layout.file_bytes, layout.file_bytes)
