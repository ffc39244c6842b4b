"""The built-in texts. All are model-written, and the held-out text shares no passage with the calibration."""

from importlib.resources import files
from typing import Literal


def builtin_text(name: Literal["calibration", "held-out"]) -> str:
    return files(__name__).joinpath(f"{name}.txt").read_text(encoding="utf-8")
