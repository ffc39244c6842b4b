"""Sends the progress of huggingface_hub's own downloads to ours, so that it prints no bar."""

import io
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from ntbench.common.progress import Progress


def bar_reporting_to(progress: Progress, task: str) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **options: Any) -> None:
            if self.total:
                progress(task, self.n, self.total)

    return Bar
