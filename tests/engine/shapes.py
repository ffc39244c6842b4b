"""Models that exist only as sizes, for the planner."""

from itertools import count

from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Architecture, Layer, Model


def sized_model(layers, hidden, feed_forward, vocabulary, formats=("Q4_K",), tied=False):
    heads = hidden // 128
    kv_heads = max(1, heads // 8)
    numbers = count()

    def tensor(rows, columns):
        number = next(numbers)
        return Tensor(f"t{number}", FORMATS[formats[number % len(formats)]], rows, columns, 0, number * 2**32)

    def layer():
        attention = [tensor(rows, hidden) for rows in (1, hidden, kv_heads * 128, kv_heads * 128, hidden)]
        ffn = [tensor(rows, hidden) for rows in (1, feed_forward, feed_forward)]
        return Layer(*attention, *ffn, tensor(hidden, feed_forward))

    architecture = Architecture(
        "llama", layers, hidden, feed_forward, heads, kv_heads, 128, vocabulary, 8192, 1e-5, "interleaved", ()
    )
    embedding = tensor(vocabulary, hidden)
    body = tuple(layer() for _ in range(layers))
    output = embedding if tied else tensor(vocabulary, hidden)
    return Model("sized", (), "", "", True, architecture, embedding, body, tensor(1, hidden), output, {})


def seventy_b():
    return sized_model(80, 8192, 28672, 128256)
