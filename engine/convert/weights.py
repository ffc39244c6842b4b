"""Matches a Hugging Face model's tensors with GGUF's, and encodes them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.engine.convert.safetensors import StoredTensor
from ntbench.engine.gguf.fields import damaged, shown, unsupported
from ntbench.engine.gguf.formats import FORMATS, BlockFormat
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.config import EMBEDDING, OUTPUT, ROPE_FACTORS, ModelConfig
from ntbench.engine.models.registry import FAMILIES, tensor_shapes

_STEP_WEIGHTS = 2**20
_LARGEST_F16 = float(np.finfo(np.float16).max)
_STORED_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def has_own_head(stored: Mapping[str, StoredTensor]) -> bool:
    """A fine-tune may train the output head apart, and still say in its config that it is tied."""
    head, embedding = stored.get(_stored_name(OUTPUT)), stored.get(_stored_name(EMBEDDING))
    if head is None or embedding is None:
        return False
    if head.dimensions != embedding.dimensions or len(head.dimensions) != 2 or 0 in head.dimensions:
        return True
    rows, columns = head.dimensions
    steps = _steps(rows, columns, 1)
    return any(not np.array_equal(head.read_rows(*step), embedding.read_rows(*step)) for step in steps)


def match_tensors(
    folder: Path, config: ModelConfig, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The source of each GGUF tensor. A stored tensor that would be left over is refused."""
    matched = {}
    for name, shape in tensor_shapes(config).items():
        if name == ROPE_FACTORS:
            continue
        source = stored.get(_stored_name(name))
        if source is None:
            raise damaged(folder, f"the tensor {_stored_name(name)} is missing")
        expected = shape.dimensions
        if source.dimensions != expected:
            problem = (
                f"{source.name} has the shape {source.dimensions}, where config.json calls for {expected}"
            )
            raise damaged(source.path, problem)
        matched[name] = source
    used = {source.name for source in matched.values()}
    for name in stored:
        # Older exports saved the RoPE frequencies, and a copy of a tied embedding.
        if name not in used and name != _stored_name(OUTPUT) and not name.endswith("rotary_emb.inv_freq"):
            raise unsupported(folder, f"a variant of {config.architecture} with the tensor {shown(name)}")
    return matched


def _stored_name(name: str) -> str:
    *layer, part, kind = name.split(".")
    return (f"model.layers.{layer[1]}." if layer else "") + f"{_STORED_NAMES[part]}.{kind}"


def choose_format(name: str, config: ModelConfig, quantization: str, rows: int, columns: int) -> BlockFormat:
    if rows == 1:
        return FORMATS["F32"]
    if columns % FORMATS[quantization].block_weights:
        return FORMATS["F16"]
    # The output head suffers the most from four bits.
    return FORMATS["Q8_0" if quantization == "Q4_0" and name == config.head else quantization]


def encode(source: StoredTensor, tensor: Tensor, config: ModelConfig) -> Iterator[bytes]:
    """The tensor's bytes, a few heads' worth of rows at a time."""
    rotated = FAMILIES[config.architecture].permutes_qk and tensor.name.split(".")[-2] in (
        "attn_q",
        "attn_k",
    )
    for step in _steps(tensor.rows, tensor.columns, config.head_size):
        rows = source.read_rows(*step)
        _check_range(rows, source, tensor.format)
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
