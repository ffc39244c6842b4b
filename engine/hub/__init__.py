"""GGUF models by their names on the Hugging Face hub, such as `owner/repo:Q4_K_M`."""

import os
from collections.abc import Callable
from pathlib import Path

from ntbench.common.progress import Progress, silent
from ntbench.engine.hub.names import HubName

__all__ = ["HubName", "locate", "locate_cached"]


def locate(
    model: str | os.PathLike[str],
    progress: Progress = silent,
    confirm: Callable[[str, int, Path], None] = lambda title, size_bytes, folder: None,
) -> Path:
    """The path of a local model, or of a hub's in the cache. `confirm` may raise to stop a download."""
    if not (name := HubName.parse(model)):
        return Path(model)
    from ntbench.engine.hub.repository import fetch  # huggingface_hub is slow to import

    return fetch(name, progress, confirm)


def locate_cached(model: str) -> Path:
    """As `locate`, for a command that has no reason to download."""
    if not (name := HubName.parse(model)):
        return Path(model)
    from ntbench.engine.hub.repository import cached

    return cached(name)
