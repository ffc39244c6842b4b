"""Encodes a Hugging Face model's tensors in GGUF's types."""

from collections.abc import Iterator, Mapping

import gguf
import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.engine.convert.safetensors import StoredTensor
from ntbench.engine.convert.sources import Rows, stored_names
from ntbench.engine.gguf.fields import damaged
from ntbench.engine.gguf.formats import FORMATS, BlockFormat
from ntbench.engine.gguf.tensor import Tensor, TensorShape
from ntbench.engine.models.config import EMBEDDING, OUTPUT, ROUTER, ModelConfig
from ntbench.engine.models.registry import FAMILIES

_STEP_WEIGHTS = 2**20
_LARGEST_F16 = float(np.finfo(np.float16).max)


def has_own_head(stored: Mapping[str, StoredTensor]) -> bool:
    """A fine-tune may train the output head apart, and still say in its config that it is tied."""
    head, embedding = (stored.get(stored_names(name)[0]) for name in (OUTPUT, EMBEDDING))
    if head is None or embedding is None:
        return False
    if head.dimensions != embedding.dimensions or len(head.dimensions) != 2 or 0 in head.dimensions:
        return True
    rows, columns = head.dimensions
    steps = _steps(rows, columns, 1)
    return any(not np.array_equal(head.read_rows(*step), embedding.read_rows(*step)) for step in steps)


def choose_format(name: str, config: ModelConfig, quantization: str, shape: TensorShape) -> BlockFormat:
    if shape.rows == 1 or name.endswith(ROUTER):
        return FORMATS["F32"]
    if shape.columns % FORMATS[quantization].block_weights:
        return FORMATS["F16"]
    # The output head suffers the most from four bits.
    return FORMATS["Q8_0" if quantization == "Q4_0" and name == config.head else quantization]


def encode(source: Rows, tensor: Tensor, config: ModelConfig) -> Iterator[bytes]:
    """The bytes of these rows of the tensor, a few heads' worth of rows at a time."""
    rotated = FAMILIES[config.architecture].permutes_qk and tensor.name.split(".")[-2] in (
        "attn_q",
        "attn_k",
    )
    for first, count in _steps(source.length, tensor.columns, config.head_size):
        rows = source.tensor.read_rows(source.first + first, count)
        _check_range(rows, source.tensor, tensor.format)
        if rotated:
            rows = _interleave_halves(rows, config.head_size, 1 if tensor.rows == 1 else tensor.columns)
        yield gguf.quants.quantize(rows, gguf.GGMLQuantizationType(tensor.format.ggml_id)).tobytes()


def _steps(rows: int, columns: int, multiple: int) -> Iterator[tuple[int, int]]:
    """The first row and the number of rows of each part that is held in memory."""
    step = max(1, _STEP_WEIGHTS // columns // multiple) * multiple
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


def _interleave_halves(rows: NDArray[np.float32], head_size: int, width: int) -> NDArray[np.float32]:
    """transformers rotates a head's outputs (i, i + half) together, and GGUF's Llama (2i, 2i + 1)."""
    return rows.reshape(-1, 2, head_size // 2, width).swapaxes(1, 2).reshape(rows.shape)


def _check_range(rows: NDArray[np.float32], source: StoredTensor, block_format: BlockFormat) -> None:
    largest = max(rows.max(), -rows.min())
    if not np.isfinite(largest):
        raise damaged(source.path, f"the tensor {source.name} holds values that are not finite")
    if largest > _LARGEST_F16 and block_format.name != "F32":
        raise InputError(
            f"The tensor {source.name} in {source.path} holds {largest:g}, too much for {block_format.name}.",
            "Import it with --quant f32.",
        )
