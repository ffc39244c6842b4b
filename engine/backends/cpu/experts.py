"""The experts' scratch memory, and the CPU's share of a token's experts when a GPU runs the model."""

import ctypes
from collections.abc import Collection

from ntbench.engine.backends.base import ExpertsConfig
from ntbench.engine.backends.cpu import library, ops
from ntbench.engine.backends.memory import HostBuffer


class ExpertScratch:
    """Room for `rows` choices of an expert, in a layer with any of `configs`."""

    def __init__(self, configs: Collection[ExpertsConfig], rows: int, threads: int, exact: bool) -> None:
        rows = min(rows, ops.WAVE_ROWS)
        hidden, width = max(config.hidden for config in configs), max(config.width for config in configs)
        sizes = [rows * floats * ops.FLOAT_BYTES for floats in (hidden, 2 * width, width)]
        self._memory = [HostBuffer(size) for size in (*sizes, ops.quantized_bytes(rows, max(hidden, width)))]
        self.mlps = {
            config: ops.ExpertMlps(
                threads,
                config.used,
                config.hidden,
                config.width,
                exact,
                library.prefers_one_stream(),
                tuple(format.ggml_id for format in config.formats),
                config.slice_bytes,
                *(memory.address for memory in self._memory),
            )
            for config in configs
        }


class CpuExperts:
    """Computes some of one token's experts. Only one thread may use it at a time."""

    def __init__(self, config: ExpertsConfig, threads: int, exact: bool) -> None:
        self._scratch = ExpertScratch([config], config.used, threads, exact)
        self._mlps = ctypes.addressof(self._scratch.mlps[config])
        self._sum_experts = library.best().sum_experts

    def run(self, x: int, slices: int, weights: int, out: int) -> None:
        """Overwrite `out` with the weighted sum of the experts' outputs. All four are addresses.

        `x` and `out` are float32 [hidden], and `weights` is float32 [used]. `slices` is uint64 [used][3],
        and its rows that begin with 0 are left out.
        """
        self._sum_experts(self._mlps, x, slices, weights, out)
