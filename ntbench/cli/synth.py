"""`ntbench synth`"""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Size(StrEnum):
    SMALL = "1b"
    MEDIUM = "8b"
    LARGE = "70b"


class Quant(StrEnum):
    Q4_K_M = "q4_k_m"
    Q6_K = "q6_k"
    Q8_0 = "q8_0"


def command(
    size: Annotated[
        Size, typer.Argument(case_sensitive=False, help="The Llama 3 model whose shape to take.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write.")],
    quant: Annotated[Quant, typer.Option(case_sensitive=False, help="The weights' types.")] = Quant.Q4_K_M,
    layers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The number of layers, if not the real model's.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same file.")] = 0,
) -> None:
    """Write a model with a real shape and random weights, to test hardware."""
    from ntbench.cli.terminal import note, progress_bars
    from ntbench.common.sizes import format_rate, format_size
    from ntbench.engine.synth import write_synthetic

    started = time.perf_counter()
    with progress_bars() as progress:
        write_synthetic(output, size, quant.name, layers, seed, progress)
    size_bytes = output.stat().st_size
    rate = format_rate(size_bytes / (time.perf_counter() - started))
    note(f"Wrote {output}: {format_size(size_bytes)} at {rate}.")
    note("Its weights are random: it is for measuring speed, and its text means nothing.")
