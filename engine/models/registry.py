"""The model families that ntbench runs, and the tensors that follow from a config."""

from collections.abc import Callable

from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.config import EMBEDDING, OUTPUT_NORM, ROPE_FACTORS, ModelConfig
from ntbench.engine.models.families import llama, qwen2, qwen3
from ntbench.engine.models.layers import Layer, Take

FAMILIES = {family.architecture: family for family in (llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY)}


def build_layers(config: ModelConfig, find: Callable[[str, int, int], Tensor]) -> tuple[Layer, ...]:
    """`find` gives a tensor by its full name, rows and columns."""

    def take_in(index: int) -> Take:
        return lambda name, rows, columns, experts=0: find(f"blk.{index}.{name}", rows, columns)

    family = FAMILIES[config.architecture]
    return tuple(family.layer(config, index, take_in(index)) for index in range(config.layers))


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Each tensor's rows and columns, in the order in which a pass reads them."""
    shapes = {ROPE_FACTORS: (1, config.head_size // 2)} if config.rope_factors else {}
    if not config.tied:  # a tied embedding is the output head, and is read last
        shapes[EMBEDDING] = (config.vocabulary, config.hidden)
    for layer in build_layers(config, _placeholder):
        matrices = (tensor for module in layer for fused in module.matmuls for tensor in fused)
        shapes |= {tensor.name: (tensor.rows, tensor.columns) for tensor in (*layer.vectors, *matrices)}
    return shapes | {OUTPUT_NORM: (1, config.hidden), config.head: (config.vocabulary, config.hidden)}


def _placeholder(name: str, rows: int, columns: int) -> Tensor:
    return Tensor(name, FORMATS["F32"], rows, columns, shard=0, offset=0)
