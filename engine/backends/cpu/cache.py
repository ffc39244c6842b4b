"""One layer's keys and values, laid out for csrc/attention.c."""

import numpy as np
from numpy.typing import NDArray

from ntbench.common.sizes import round_up
from ntbench.engine.backends.base import AttentionConfig
from ntbench.engine.backends.cpu.steps import KEY_TILE, WIDEST_VECTOR
from ntbench.engine.backends.memory import HostBuffer


class LayerCache:
    """Keys are transposed in tiles, so that one vector holds the same element of consecutive rows."""

    def __init__(self, config: AttentionConfig, context: int) -> None:
        self.config = config
        heads, size = config.kv_heads, config.head_size
        self.rows = round_up(context, KEY_TILE)
        self.value_width = round_up(size, WIDEST_VECTOR)
        key_count, value_count = heads * self.rows * size, heads * self.rows * self.value_width
        memory = HostBuffer(2 * (key_count + value_count))
        halves = memory.bytes.view(np.uint16)
        self._keys = halves[:key_count].reshape(heads, -1, size, KEY_TILE)
        self._values = halves[key_count : key_count + value_count].reshape(heads, self.rows, -1)
        self.keys_address = memory.address
        self.values_address = memory.address + self._keys.nbytes

    def move(self, sources: NDArray[np.intp], targets: NDArray[np.intp]) -> None:
        moved = self._keys[:, sources // KEY_TILE, :, sources % KEY_TILE]
        self._keys[:, targets // KEY_TILE, :, targets % KEY_TILE] = moved
        self._values[:, targets] = self._values[:, sources]
