"""The model families that ntbench runs, and the tensors that follow from a config."""

from collections.abc import Callable

from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.gguf.tensor import Tensor, TensorShape
from ntbench.engine.models.config import EMBEDDING, OUTPUT_NORM, ROPE_FACTORS, ModelConfig
from ntbench.engine.models.families import granitemoe, llama, qwen2, qwen3, qwen3moe
from ntbench.engine.models.layers import Layer, Take

FAMILIES = {
    family.architecture: family
    for family in (llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY, qwen3moe.FAMILY, granitemoe.FAMILY)
}


def build_layers(config: ModelConfig, find: Callable[[str, TensorShape], Tensor]) -> tuple[Layer, ...]:
    """`find` gives a tensor by its full name and its shape."""

    def take_in(index: int) -> Take:
        return lambda name, rows, columns, experts=0: find(
            f"blk.{index}.{name}", TensorShape(rows * (experts or 1), columns, experts)
        )

    family = FAMILIES[config.architecture]
    return tuple(family.layer(config, index, take_in(index)) for index in range(config.layers))


def tensor_shapes(config: ModelConfig) -> dict[str, TensorShape]:
    """Each tensor's shape, in the order in which a pass reads them."""
    shapes = {ROPE_FACTORS: TensorShape(1, config.head_size // 2)} if config.rope_factors else {}
    table = TensorShape(config.vocabulary, config.hidden)
    if not config.tied:  # a tied embedding is the output head, and is read last
        shapes[EMBEDDING] = table
    for layer in build_layers(config, _placeholder):
        matrices = (tensor for module in layer for fused in module.matmuls for tensor in fused)
        stacks = (stack for module in layer if module.experts for stack in module.experts.tensors)
        shapes |= {tensor.name: tensor.shape for tensor in (*layer.vectors, *matrices, *stacks)}
    return shapes | {OUTPUT_NORM: TensorShape(1, config.hidden), config.head: table}


def _placeholder(name: str, shape: TensorShape) -> Tensor:
    return Tensor(name, FORMATS["F32"], shape.rows, shape.columns, shard=0, offset=0, experts=shape.experts)
