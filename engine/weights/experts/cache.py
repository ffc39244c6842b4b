"""Which expert is in which slot. The policy is in csrc/cache.c; it moves no data and needs no device."""

import ctypes
import weakref
from ctypes import c_bool, c_float, c_int32, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import Indices
from ntbench.engine.backends.cpu.library import open_library

NONE = -1
PLACEMENT = np.dtype([(name, np.int32) for name in ("vram_slot", "ram_slot", "spill_slot", "reads")])
"""Where an expert is, and how it gets there: `Placement` in csrc/cache.h."""
FEWEST_SLOTS = 2
FILLER_SLOTS = 8  # the most that `claim_empty` holds at a time
_LARGEST_WAVE = 64


class Tally(NamedTuple):
    """The first four count a token's use of an expert, and the rest count slots."""

    vram_hits: int
    ram_hits: int
    drive_reads: int
    on_cpu: int
    uploads: int
    reads: int
    spills: int


@cache
def library() -> ctypes.CDLL:
    loaded = open_library(Path(__file__).with_name("expert-cache.so"))
    for name, result, arguments in (
        ("cache_new", c_void_p, (c_size_t, c_size_t, c_size_t, c_bool)),
        ("cache_place", c_size_t, (c_void_p, c_void_p, c_void_p, c_size_t, c_size_t, c_float, c_void_p)),
        ("cache_release", None, (c_void_p, c_bool)),
        ("cache_end_layer", None, (c_void_p, c_size_t, c_size_t)),
        ("cache_claim_empty", c_int32, (c_void_p, c_int32)),
        ("cache_publish", None, (c_void_p, c_int32, c_int32, c_void_p, c_void_p)),
        *((f"cache_{name}", None, (c_void_p,)) for name in ("begin_pass", "forget_pass", "free")),
        ("serve", ctypes.c_int, (c_void_p,)),
    ):
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class ExpertCache:
    """Slots for `keys` experts of one size. Without a GPU there are no VRAM slots.

    A wave is the experts of one call of `place`. Two waves can be held at once: one is being fetched while
    the other is being multiplied.
    """

    def __init__(self, keys: int, vram_slots: int, ram_slots: int, used: int) -> None:
        fewest = min(vram_slots or ram_slots, ram_slots)
        if fewest < FEWEST_SLOTS:
            raise ValueError(f"a cache needs {FEWEST_SLOTS} slots")
        self.keys = keys
        # A miss holds one RAM slot, and another if it spills.
        self.wave = max(1, min(_LARGEST_WAVE, fewest // 2, (ram_slots - FILLER_SLOTS) // 4))
        self.holds_a_layer = fewest >= used
        self.is_roomy = ram_slots >= max(4 * self.wave, 2 * used) + FILLER_SLOTS
        self.offsets = np.zeros((keys, 3), np.uint32)  # of each slice within its slot, in either memory
        self._library = library()
        self.handle: int = self._library.cache_new(keys, vram_slots, ram_slots, self.is_roomy)
        if not self.handle:
            raise MemoryError
        weakref.finalize(self, self._library.cache_free, self.handle).atexit = False

    def place(self, keys: Indices, uses: Indices, tokens: int = 1) -> NDArray[np.void]:
        """Find or make room for a wave of distinct keys, each wanted by `uses` of a pass's `tokens`.

        It releases all but the wave before it. The caller must carry out the `PLACEMENT`s in order.
        """
        keys, uses = (np.ascontiguousarray(array, np.int32) for array in (keys, uses))
        if not len(uses) == len(keys) <= self.wave or keys.view(np.uint32).max() >= self.keys:
            raise ValueError(f"{keys} is no wave of at most {self.wave} keys below {self.keys}")
        placements = np.empty(len(keys), PLACEMENT)
        self._library.cache_release(self.handle, True)
        self._library.cache_place(
            self.handle, keys.ctypes.data, uses.ctypes.data, len(keys), tokens, 0, placements.ctypes.data
        )
        return placements

    def begin_pass(self) -> None:
        self._library.cache_begin_pass(self.handle)

    def end_layer(self, first_key: int, count: int) -> None:
        """Release every slot, and let the use counts of a layer's keys decay."""
        if not 0 <= first_key <= first_key + count <= self.keys:
            raise ValueError(f"{count} keys from {first_key} on are not all below {self.keys}")
        self._library.cache_end_layer(self.handle, first_key, count)

    def forget_pass(self) -> None:
        """Empty the slots that were assigned in a pass that broke off: their bytes may not have arrived."""
        self._library.cache_forget_pass(self.handle)

    def claim_empty(self, key: int) -> int:
        """An empty RAM slot for an expert that is in no cache, or `NONE`. Any thread may call this."""
        return int(self._library.cache_claim_empty(self.handle, key))

    def publish(self, slot: int, key: int, offsets: list[int] | None) -> None:
        """Hand a claimed slot back, with the offsets of the slices that it now holds, or empty."""
        values = np.array(offsets or (), np.uint32)
        self._library.cache_publish(
            self.handle, slot, key if offsets else NONE, self.offsets[key].ctypes.data, values.ctypes.data
        )

    def tally(self) -> Tally:
        return Tally(*(ctypes.c_uint64 * len(Tally._fields)).from_address(self.handle))
