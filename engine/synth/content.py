"""The bytes of a synthetic model, made a chunk at a time and in any order."""

import math
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from ntbench.common.sizes import KIB, MIB, round_up
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.gguf.writer import Layout
from ntbench.engine.models.config import EMBEDDING, OUTPUT_NORM, ROPE_FACTORS, ModelConfig
from ntbench.engine.synth.noise import tame
from ntbench.engine.synth.vocabulary import STOP_TOKENS

CHUNK_BYTES = 8 * MIB
MARGIN_BYTES = 4 * KIB  # on both sides of a chunk, for the blocks that cross its ends
_STEP_WORDS = 64 * KIB  # random words are made a cache's worth at a time
_LOGIT_DEVIATION = 3.0


class Content:
    def __init__(self, layout: Layout, config: ModelConfig, seed: int) -> None:
        self.size_bytes = layout.file_bytes
        self._config = config
        self._seed = seed
        self._matrices = [tensor for tensor in layout.tensors if tensor.rows > 1]
        self._ends = [tensor.offset + tensor.size_bytes for tensor in self._matrices]
        self._fixed = {0: layout.header}
        random = np.random.default_rng(seed)
        for tensor in layout.tensors:
            if tensor.rows == 1:
                self._fixed[tensor.offset] = self._vector(tensor, random).astype(np.float32).tobytes()
            elif tensor.name == config.head:
                # With logits of zero the stop tokens never win, so greedy runs have their full length.
                stop_bytes = STOP_TOKENS * tensor.row_bytes
                self._fixed[tensor.offset + tensor.size_bytes - stop_bytes] = bytes(stop_bytes)

    def fill(self, buffer: NDArray[np.uint8], start: int) -> None:
        """Put the chunk that begins at the file offset `start` into `buffer`, after the margin."""
        end = min(start + CHUNK_BYTES, self.size_bytes)
        origin = start - MARGIN_BYTES
        words = buffer[: round_up(end - origin + MARGIN_BYTES, 8)].view(np.uint64)
        bits = np.random.SFC64([self._seed, start])
        for first in range(0, len(words), _STEP_WORDS):
            step = words[first : first + _STEP_WORDS]
            step[:] = bits.random_raw(len(step))
        for tensor in self._matrices[bisect_right(self._ends, start) :]:
            if tensor.offset >= end:
                break
            block_bytes = tensor.format.block_bytes
            low = max(0, start - tensor.offset) // block_bytes * block_bytes
            high = min(tensor.size_bytes, round_up(end - tensor.offset, block_bytes))
            tame(buffer[tensor.offset + low - origin :][: high - low], tensor.format, self._deviation(tensor))
        for offset, content in self._fixed.items():
            if offset < end and start < offset + len(content):
                part = np.frombuffer(content, np.uint8)[max(0, start - offset) : end - offset]
                buffer[max(start, offset) - origin :][: len(part)] = part

    def _deviation(self, tensor: Tensor) -> float:
        """A matrix keeps its input's size, so the residual stream grows only as the root of the depth."""
        if tensor.name == EMBEDDING and not self._config.tied:
            return 1.0
        gain = 1.0
        if tensor.name == self._config.head:
            gain = _LOGIT_DEVIATION
        elif tensor.name.endswith("attn_output.weight"):
            # Random attention averages the context. Too much drowns the token, and the text loops.
            gain = min(0.25 if self._config.tied else 1.0, 4 / self._config.layers)
        return gain / math.sqrt(tensor.columns)

    def _vector(self, tensor: Tensor, random: np.random.Generator) -> NDArray[np.floating]:
        if tensor.name == ROPE_FACTORS:
            return np.array(self._config.rope_factors)
        centre = 0.0 if tensor.name.endswith(".bias") else 1.0
        values = random.uniform(centre - 0.25, centre + 0.25, tensor.columns)
        if tensor.name == OUTPUT_NORM and self._config.tied:
            values[::2] *= -1  # or each token would predict itself
        return values
