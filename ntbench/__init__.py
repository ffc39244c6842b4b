"""An honest benchmark and streaming engine for language models larger than the GPU.

The names in `__all__` are the public API. All the modules below this one are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ntbench.common.errors import InputError, MismatchError, NtbenchError, UnavailableError
from ntbench.common.version import __version__

__all__ = [
    "LLM",
    "Generation",
    "InputError",
    "MismatchError",
    "NtbenchError",
    "Result",
    "UnavailableError",
    "__version__",
    "compare",
    "generate",
    "load",
    "load_result",
    "write_report",
]

if TYPE_CHECKING:
    from ntbench.api import compare, generate, load, load_result, write_report
    from ntbench.engine.llm import LLM, Generation
    from ntbench.reports.result import Result
else:

    def __getattr__(name: str) -> object:
        """Load the engine only for a program that uses it, so that the command line starts quickly."""
        if name not in __all__:
            raise AttributeError(f"module 'ntbench' has no attribute {name!r}")
        return getattr(import_module("ntbench.api"), name)
