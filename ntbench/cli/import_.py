"""`ntbench import`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Quant(StrEnum):
    F32 = "f32"
    F16 = "f16"
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER_OR_HUB_ID", help="A Llama, Mistral, Qwen2 or Qwen3 model in safetensors."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The GGUF file to write.")],
    quant: Annotated[Quant, typer.Option(case_sensitive=False, help="The weights' type.")] = Quant.Q8_0,
) -> None:
    """Convert a Hugging Face model to GGUF."""
    from ntbench.cli.terminal import note, progress_bars
    from ntbench.common.sizes import format_size
    from ntbench.engine.convert import import_model
    from ntbench.engine.models import open_model

    with progress_bars() as progress:
        import_model(source, output, quant.name, progress)
    model = open_model(output)
    note(f"Wrote {output}: {model.name}, {model.quantization}, {format_size(output.stat().st_size)}.")
