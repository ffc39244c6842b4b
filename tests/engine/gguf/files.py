"""Makes GGUF files that are wrong in one chosen way."""

from contextlib import suppress

import numpy as np
import pytest

from ntbench.common.errors import InputError
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.gguf.tensor import TensorShape
from ntbench.engine.gguf.writer import lay_out
from ntbench.engine.models import open_model
from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.registry import tensor_shapes
from ntbench.engine.synth.vocabulary import synthetic_vocabulary
from ntbench.engine.tokenizer.tokenizer import Tokenizer

SHAPE = ModelConfig(
    "llama",
    layers=1,
    hidden=32,
    feed_forward=32,
    heads=2,
    kv_heads=1,
    head_size=16,
    vocabulary=264,
    context=64,
)
METADATA = SHAPE.metadata() | synthetic_vocabulary(SHAPE.vocabulary)
TENSORS = {name: (FORMATS["F32"], *size) for name, size in tensor_shapes(SHAPE).items()}
ODD_VALUES = [
    *(None, True, 0, 1, 3, 2**32 - 1, np.int64(-7), np.uint64(2**64 - 1)),
    *(0.0, -1.0, 1e-36, float("nan"), float("inf"), np.float64(1e300)),
    *("", "llama", "\x1b[2J", [], ["a b"], [""] * 264, np.array([]), np.array([1, 2]), np.full(264, np.nan)),
]


def write_gguf(path, metadata, tensors):
    layout = lay_out(
        {key: value for key, value in metadata.items() if value is not None},
        {name: (value[0], TensorShape(*value[1:])) for name, value in tensors.items() if value is not None},
    )
    path.write_bytes(layout.header.ljust(layout.file_bytes, b"\0"))
    return path


def changed_model(folder, metadata=None, tensors=None):
    """A small model with some keys and tensors added, replaced or, where given as None, left out."""
    return write_gguf(folder / "model.gguf", METADATA | (metadata or {}), TENSORS | (tensors or {}))


def refusal(path, use=lambda model: None):
    """The message with which the file is refused. It must name the file and a next step."""
    with pytest.raises(InputError) as caught:
        use(open_model(path))
    assert str(path) in caught.value.cause
    assert caught.value.fix
    return str(caught.value)


def use_or_refuse(path):
    with suppress(InputError):
        tokenizer = Tokenizer(open_model(path))
        tokenizer.decode(tokenizer.encode("tee <|eot_id|> é"))
