"""Loads kernels, launches them, and records launches as graphs."""

import ctypes
import struct
from collections.abc import Callable
from typing import TypeVar

from cupy.cuda import driver, runtime

from ntbench.engine.backends.cuda.compiler import image_of
from ntbench.engine.backends.cuda.variants import Card, Variant

Result = TypeVar("Result")
Grid = tuple[int, int, int]

CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_CU_LAUNCH_CONFIG = struct.Struct("7IPPI4x")
_START_EARLY = ctypes.create_string_buffer(
    struct.pack("i4xi60x", CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
)


class Kernels:
    """The kernels that are loaded on a card."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._modules: list[int] = []
        self._functions: dict[tuple[object, ...], int] = {}

    def function(self, variant: Variant) -> int:
        key = (variant.kernel, variant.macros)
        return self._functions.get(key) or self._functions.setdefault(key, self._load(variant))

    def close(self) -> None:
        self._functions.clear()
        while self._modules:
            driver.moduleUnload(self._modules.pop())

    def _load(self, variant: Variant) -> int:
        module = driver.moduleLoadData(image_of(variant, self.card.target))
        self._modules.append(module)
        function: int = driver.moduleGetFunction(module, variant.kernel)
        if variant.shared_bytes:
            most = self.card.shared_bytes - driver.funcGetAttribute(
                driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
            )
            driver.funcSetAttribute(function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        if variant.kernel not in ("multiply_floats", "read_memory"):
            # Kernels can share a multiprocessor only if they agree on how its L1 cache is divided.
            driver.funcSetAttribute(function, driver.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        return function


class Launcher:
    """One thread's way onto a stream. Each kernel takes one struct, which its caller packs."""

    def __init__(self, kernels: Kernels, stream: int) -> None:
        self.card = kernels.card
        self.stream = stream
        self._kernels = kernels
        self._starts_early = False
        # CuPy's own launch cannot ask for an early start.
        self._launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx

    def launch(self, variant: Variant, grid: Grid, arguments: bytes) -> None:
        function = ctypes.c_void_p(self._kernels.function(variant))
        attributes = (ctypes.addressof(_START_EARLY), 1) if self._starts_early else (0, 0)
        config = _CU_LAUNCH_CONFIG.pack(
            *grid, variant.threads, 1, 1, variant.shared_bytes, self.stream, *attributes
        )
        if status := self._launch(config, function, ctypes.byref(ctypes.c_char_p(arguments)), None):
            raise driver.CUDADriverError(status)

    def record(self, operations: Callable[[], Result]) -> tuple[int, Result]:
        """Return an executable graph of the launches that `operations` makes. None of them is run.

        Only here do kernels start early, since they read their weights at once and a graph's are resident.
        """
        stream = self.stream
        # On a stream of its own, so that another thread's event cannot end up in the graph.
        self.stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._starts_early = self.card.overlaps_kernels
        try:
            runtime.streamBeginCapture(self.stream, runtime.streamCaptureModeRelaxed)
            try:
                result = operations()
            finally:
                graph = runtime.streamEndCapture(self.stream)
            try:
                return runtime.graphInstantiate(graph), result
            finally:
                runtime.graphDestroy(graph)
        finally:
            runtime.streamDestroy(self.stream)
            self.stream, self._starts_early = stream, False
