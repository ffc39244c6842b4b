import ctypes
import mmap

import numpy as np
import pytest

from ntbench.common.sizes import round_up
from ntbench.engine.backends.cpu import library

pytest.register_assert_rewrite("tests.engine.backends.contract")


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Makes the CPU seem to have nothing better than this instruction set."""
    if request.param not in library.runnable_instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setattr(library, "runnable_instruction_sets", lambda: (request.param,))
    return request.param


@pytest.fixture
def copy_in():
    """Copies bytes to just before an unreadable page, so that a kernel that reads past them crashes."""
    kept = []

    def before_guard_page(data):
        size = round_up(data.nbytes, mmap.PAGESIZE)
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        kept.append(memory)
        memory[size - data.nbytes : size] = data.ravel()
        guard = memory.ctypes.data + size
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return guard - data.nbytes

    return before_guard_page
