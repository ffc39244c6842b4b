"""Finds the rows of each GGUF tensor among a Hugging Face model's tensors."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ntbench.engine.convert.safetensors import StoredTensor
from ntbench.engine.gguf.fields import damaged, shown, unsupported
from ntbench.engine.gguf.tensor import TensorShape
from ntbench.engine.models.config import OUTPUT, ROPE_FACTORS, ModelConfig
from ntbench.engine.models.registry import tensor_shapes

_MIXTURES = ("mlp", "block_sparse_moe")
_STORED_NAMES = {
    "token_embd": ["model.embed_tokens"],
    "output_norm": ["model.norm"],
    "output": ["lm_head"],
    "attn_norm": ["input_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "attn_output": ["self_attn.o_proj"],
    "ffn_norm": ["post_attention_layernorm"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj"],
    "ffn_down": ["mlp.down_proj"],
    "ffn_gate_inp": list(map(".".join, product(_MIXTURES, ("gate", "router.layer", "router")))),
}


class _StackNames(NamedTuple):
    """transformers has saved experts one by one and stacked, each under two sets of names."""

    single: tuple[str, ...]
    stacked: tuple[str, ...]
    part: int = 0  # which of the matrices that a stacked expert joins
    parts: int = 1


_GATE_UP = ("experts.gate_up_proj", "input_linear.weight")
_STACK_NAMES = {
    "ffn_gate_exps": _StackNames(("gate_proj", "w1"), _GATE_UP, 0, 2),
    "ffn_up_exps": _StackNames(("up_proj", "w3"), _GATE_UP, 1, 2),
    "ffn_down_exps": _StackNames(("down_proj", "w2"), ("experts.down_proj", "output_linear.weight")),
}


class Rows(NamedTuple):
    """Consecutive rows of a stored tensor."""

    tensor: StoredTensor
    first: int
    length: int


def match_tensors(
    folder: Path, config: ModelConfig, stored: Mapping[str, StoredTensor]
) -> dict[str, list[Rows]]:
    """The source of each GGUF tensor. A stored tensor that would be left over is refused."""
    matched = {}
    for name, shape in tensor_shapes(config).items():
        if shape.experts:
            matched[name] = _match_stack(folder, name, shape, stored)
        elif name != ROPE_FACTORS:
            matched[name] = [Rows(_find(folder, stored_names(name), shape.dimensions, stored), 0, shape.rows)]
    used = {rows.tensor.name for source in matched.values() for rows in source} | {*stored_names(OUTPUT)}
    for name in stored:
        # Older exports saved the RoPE frequencies, and a copy of a tied embedding.
        if name not in used and not name.endswith("rotary_emb.inv_freq"):
            raise unsupported(folder, f"a variant of {config.architecture} with the tensor {shown(name)}")
    return matched


def stored_names(name: str) -> list[str]:
    *layer, part, kind = name.split(".")
    prefix = f"model.layers.{layer[1]}." if layer else ""
    return [f"{prefix}{stored}.{kind}" for stored in _STORED_NAMES[part]]


def _match_stack(
    folder: Path, name: str, shape: TensorShape, stored: Mapping[str, StoredTensor]
) -> list[Rows]:
    _, layer, part, _ = name.split(".")
    names, (experts, rows, columns) = _STACK_NAMES[part], shape.dimensions
    mixtures = [f"model.layers.{layer}.{mixture}" for mixture in _MIXTURES]
    stacked = list(map(".".join, product(mixtures, names.stacked)))
    if any(candidate in stored for candidate in stacked):
        stack = _find(folder, stacked, (experts, names.parts * rows, columns), stored)
        return [Rows(stack, (expert * names.parts + names.part) * rows, rows) for expert in range(experts)]
    singles = (
        [f"{mixture}.experts.{expert}.{single}.weight" for mixture in mixtures for single in names.single]
        for expert in range(experts)
    )
    return [Rows(_find(folder, candidates, (rows, columns), stored), 0, rows) for candidates in singles]


def _find(
    folder: Path, candidates: list[str], dimensions: tuple[int, ...], stored: Mapping[str, StoredTensor]
) -> StoredTensor:
    found = next((stored[name] for name in candidates if name in stored), None)
    if found is None:
        others = ", under each of the names that it may have" if candidates[1:] else ""
        raise damaged(folder, f"the tensor {candidates[0]} is missing{others}")
    if found.dimensions != dimensions:
        problem = f"{found.name} has the shape {found.dimensions}, where config.json calls for {dimensions}"
        raise damaged(found.path, problem)
    return found
