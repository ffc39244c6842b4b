"""Host memory that a drive and a GPU can both reach by DMA."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import NtbenchError
from ntbench.common.sizes import MIB, format_size, round_up

PAGE_BYTES = 4096
HUGE_PAGE_BYTES = 2 * MIB


def footprint_bytes(size_bytes: int) -> int:
    """The most RAM that a `HostBuffer` of this size takes."""
    return round_up(size_bytes, HUGE_PAGE_BYTES if _on_huge_pages(size_bytes) else PAGE_BYTES)


def _on_huge_pages(size_bytes: int) -> bool:
    return 2 * size_bytes >= HUGE_PAGE_BYTES


class HostBuffer:
    """Zeroed anonymous memory that starts on a huge page, and is unmapped with its last reference.

    It is ours and not the CUDA driver's, because O_DIRECT and VFIO cannot pin the driver's memory.
    Whatever lets a device write here must hold a reference until that device has stopped.
    """

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = round_up(max(size_bytes, 1), PAGE_BYTES)
        try:
            mapping = mmap.mmap(-1, self.size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise NtbenchError(
                f"Cannot allocate {format_size(size_bytes)} of RAM: {error}.", "Give a smaller --ram."
            ) from error
        # Huge pages make direct reads several times faster; a forked child must not share pinned pages.
        pages = mmap.MADV_HUGEPAGE if _on_huge_pages(self.size_bytes) else mmap.MADV_NOHUGEPAGE
        for advice in (pages, mmap.MADV_DONTFORK):
            with suppress(OSError):
                mapping.madvise(advice)
        whole = np.frombuffer(mapping, np.uint8)
        start = -whole.ctypes.data % HUGE_PAGE_BYTES
        self.bytes: NDArray[np.uint8] = whole[start : start + self.size_bytes]
        self.address: int = self.bytes.ctypes.data

    def touch(self) -> None:
        """Fault every page in now, so that no timed read pays for it."""
        self.bytes[::PAGE_BYTES] = 0
