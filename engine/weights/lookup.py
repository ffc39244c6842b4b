"""The weights that are read and not multiplied: embedding rows, norms and biases. The host does this."""

from collections.abc import Sequence

import numpy as np

from ntbench.engine.backends.base import Floats
from ntbench.engine.backends.cpu.kernels import dequantize
from ntbench.engine.gguf.tensor import Extent, Tensor
from ntbench.engine.sources.files import ModelFiles


class Lookup:
    """`table` holds the embedding's bytes if they are in RAM. Otherwise rows come from the file."""

    def __init__(self, files: ModelFiles, embedding: Tensor, table: memoryview | None) -> None:
        self._files = files
        self._embedding = embedding
        self._rows = None if table is None else np.frombuffer(table, np.uint8).reshape(embedding.rows, -1)

    def embed(self, tokens: Sequence[int]) -> Floats:
        tensor = self._embedding
        if not all(0 <= token < tensor.rows for token in tokens):
            raise ValueError(f"a token is outside the vocabulary of {tensor.rows}")
        if self._rows is not None:
            return _decode(self._rows[list(tokens)].data, tensor, len(tokens))
        size = tensor.row_bytes
        content = self._files.read(
            [Extent(tensor.shard, tensor.offset + int(token) * size, size) for token in tokens]
        )
        return _decode(content, tensor, len(tokens))

    def vector(self, tensors: Sequence[Tensor]) -> Floats:
        """The values of one-row tensors, end to end."""
        contents = (
            self._files.read([Extent(tensor.shard, tensor.offset, tensor.size_bytes)]) for tensor in tensors
        )
        return np.concatenate(
            [_decode(content, tensor, 1)[0] for content, tensor in zip(contents, tensors, strict=True)]
        )


def _decode(content: bytes | memoryview, tensor: Tensor, rows: int) -> Floats:
    return dequantize(np.frombuffer(content, np.uint8).ctypes.data, tensor.format, rows, tensor.columns)
