"""Stands in for the driver and NVRTC, so that the CUDA back end runs with no GPU. It computes nothing."""

import ctypes
from types import SimpleNamespace

import numpy as np

from ntbench.common.sizes import GIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.planning import machine


class _Calls:
    """Any call succeeds, and returns a handle."""

    def __init__(self, real, **special):
        self._real = real
        vars(self).update(special)

    def __getattr__(self, name):
        real = getattr(self._real, name)
        return real if isinstance(real, int) or name.endswith("Error") else lambda *_: 1


class MockDriver:
    """`ahead` has the kernels compiled in the background, and `late` those that a launch waited for."""

    def __init__(self, monkeypatch, card):
        from ntbench.engine.backends.cuda import backend, compile_pool, device, events, launcher, transfers
        from ntbench.engine.weights.experts import service

        self.ahead, self.late, self.launched, self._memory = [], [], set(), []
        runtime = _Calls(
            device.runtime,
            malloc=self._allocate,
            hostAlloc=self._allocate,
            memGetInfo=lambda: (80 * GIB, 80 * GIB),
            pointerGetAttributes=lambda address: SimpleNamespace(devicePointer=address),
        )
        for module in (backend, device, events, launcher, transfers):
            monkeypatch.setattr(module, "runtime", runtime)
        monkeypatch.setattr(launcher, "driver", _Calls(device.driver))
        libcuda = SimpleNamespace(cuLaunchKernelEx=lambda *_: 0, cuStreamWaitValue32_v2=lambda *_: 0)
        monkeypatch.setattr(launcher, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: libcuda}))
        monkeypatch.setattr(compile_pool, "image_of", lambda variant, _: self.ahead.append(variant))
        monkeypatch.setattr(launcher, "image_of", lambda variant, _: self.late.append(variant))
        function = launcher.KernelCache.function
        monkeypatch.setattr(
            launcher.KernelCache,
            "function",
            lambda cache, variant: self.launched.add(variant.build) or function(cache, variant),
        )
        # As the uses of experts, this says that each was chosen once.
        monkeypatch.setattr(
            transfers.Transfers,
            "read",
            lambda _, matrix, meanwhile=None: np.ones(matrix[1:], np.int32).view(np.float32),
        )
        monkeypatch.setattr(service, "_PATIENCE_S", 0)  # no kernel will ask for an expert
        monkeypatch.setattr(device, "_query_properties", lambda: card)
        monkeypatch.setattr(device, "_vram_usage", lambda address: None)
        monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("Mock GPU", 80 * GIB, 13, 32e9, 900e9))

    def _allocate(self, size_bytes, *_):
        self._memory.append(HostBuffer(size_bytes))
        return self._memory[-1].address
