"""Physical Region Page lists for a whole buffer, built once."""

import numpy as np

from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.sources.nvme.vfio import Container

_ENTRY_BYTES = 8
_ENTRIES_PER_LIST = PAGE_BYTES // _ENTRY_BYTES
_STEP = _ENTRIES_PER_LIST // 2

LONGEST_TRANSFER_BYTES = _STEP * PAGE_BYTES


class DmaTarget:
    """A buffer with a prebuilt PRP list for a transfer to any of its pages.

    A PRP list may start anywhere in a page, but needs chaining to run past that page's end. To avoid it the
    list pages overlap: each holds 512 entries and starts 256 after the last. A transfer needs at most 256.
    """

    def __init__(self, container: Container, buffer: HostBuffer) -> None:
        self.size_bytes = buffer.size_bytes
        self._iova = container.map(buffer)
        firsts = np.arange(0, buffer.size_bytes // PAGE_BYTES, _STEP)
        lists = HostBuffer(len(firsts) * PAGE_BYTES)
        pages = firsts[:, None] + np.arange(_ENTRIES_PER_LIST)
        lists.bytes.view("<u8")[:] = (self._iova + pages * PAGE_BYTES).ravel()
        self._lists_iova = container.map(lists, writable=False)

    def pointers(self, offset: int, size_bytes: int) -> tuple[int, int]:
        """PRP1 and PRP2 for a transfer to a page-aligned offset."""
        first = self._iova + offset
        if size_bytes > 2 * PAGE_BYTES:
            list_page, entry = divmod(offset // PAGE_BYTES + 1, _STEP)
            return first, self._lists_iova + list_page * PAGE_BYTES + entry * _ENTRY_BYTES
        return first, (first + PAGE_BYTES if size_bytes > PAGE_BYTES else 0)
