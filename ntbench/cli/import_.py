"""`ntbench import`: convert a Hugging Face model."""

from typing import Annotated, Literal

import typer

from ntbench.cli import options


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FOLDER_OR_HUB_ID", help="A model in safetensors, of a family that ntbench runs."
        ),
    ],
    output: options.GgufOutput,
    quant: Annotated[Literal["f32", "f16", "q8_0", "q4_0"], options.choice("The weights' type.")] = "q8_0",
) -> None:
    """Convert a Hugging Face model to GGUF."""
    from ntbench.cli.terminal import note, progress_bars
    from ntbench.common.sizes import format_size
    from ntbench.engine.convert import import_model
    from ntbench.engine.models import open_model

    with progress_bars() as progress:
        import_model(source, output, quant.upper(), progress)
    model = open_model(output)
    note(f"Wrote {output}: {model.name}, {model.quantization}, {format_size(output.stat().st_size)}.")
