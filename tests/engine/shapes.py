"""Models that exist only as sizes, for the planner."""

from dataclasses import replace
from itertools import count

from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models import Model, ModelConfig
from ntbench.engine.models.registry import build_layers


def sized_model(layers, hidden, feed_forward, vocabulary, formats=("Q4_K",), tied=False, **fields):
    heads = hidden // 128
    numbers = count()

    def tensor(rows, columns):
        number = next(numbers)
        return Tensor(f"t{number}", FORMATS[formats[number % len(formats)]], rows, columns, 0, number * 2**32)

    config = ModelConfig(
        "llama", layers, hidden, feed_forward, heads, max(1, heads // 8), 128, vocabulary, 8192, **fields
    )
    embedding = tensor(vocabulary, hidden)
    body = build_layers(
        config, lambda name, shape: replace(tensor(shape.rows, shape.columns), experts=shape.experts)
    )
    output = embedding if tied else tensor(vocabulary, hidden)
    return Model("sized", (), "", "", True, config, embedding, body, tensor(1, hidden), output, {})


def seventy_b():
    return sized_model(80, 8192, 28672, 128256)
