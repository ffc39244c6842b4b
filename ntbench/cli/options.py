"""The options that several commands share, each declared once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import StrEnum
from pathlib import Path
from random import randrange
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ntbench.engine.settings import Sampling, Settings


class BackendChoice(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class SourceChoice(StrEnum):
    MMAP = "mmap"
    MMAP_ADVISED = "mmap-advised"
    DIRECT = "direct"
    STAGED = "staged"
    NVME = "nvme"


class OffloadChoice(StrEnum):
    STREAM = "stream"
    CPU = "cpu"
    AUTO = "auto"


class SkipMethodChoice(StrEnum):
    COSINE = "cosine"
    DAMAGE = "damage"


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def _choice(text: str) -> Any:
    return typer.Option(case_sensitive=False, help=text, show_default=False)


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A GGUF file, or the folder of a split one.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
# Each of these defaults to None.
Backend = Annotated[BackendChoice | None, _choice("Where to compute. Default: cuda if there is a GPU.")]
Source = Annotated[SourceChoice | None, _choice("How to read the drive tier. Default: direct.")]
Offload = Annotated[
    OffloadChoice | None,
    _choice("Upload the RAM tier, multiply it on the CPU, or split it. Default: stream."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=256, metavar="N", help="CPU threads. Default: the physical cores.")
]
Vram = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most to hold on the card, such as 24G. Default: what is free."),
]
Ram = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most RAM for weights and the ring. Default: what is free."),
]
Context = Annotated[int | None, typer.Option(min=1, metavar="TOKENS", help="The size of the KV cache.")]


@dataclass(frozen=True)
class SamplingOptions:
    temperature: Annotated[float, _option("T", "0 always takes the likeliest token.")] = 0.0
    top_k: Annotated[int, _option("K", "Sample from the K likeliest tokens; 0 is no limit.")] = 0
    top_p: Annotated[float, _option("P", "Sample from the likeliest tokens that add up to P.")] = 1.0
    min_p: Annotated[float, _option("P", "Drop tokens less than P times as likely as the likeliest.")] = 0.0
    repeat_penalty: Annotated[float, _option("X", "Above 1, discourages the last 64 tokens.")] = 1.0
    seed: Annotated[int | None, _option("N", "Repeats a sampled text. Default: a random one.")] = None

    def checked(self) -> "Sampling":
        from ntbench.engine.settings import Sampling

        return Sampling(**vars(self) | {"seed": randrange(2**31) if self.seed is None else self.seed})


@dataclass(frozen=True)
class EngineOptions:
    """The arguments of `ntbench.load`."""

    backend: Backend = None
    threads: Threads = None
    vram: Vram = None
    ram: Ram = None
    source: Source = None
    offload: Offload = None
    context: Context = None
    skip: Annotated[float | None, _option("FRACTION", "Skip this share of the layers' bytes. Lossy.")] = None
    skip_threshold: Annotated[
        float | None, _option("COSINE", "Skip each layer whose output is this similar to its input. Lossy.")
    ] = None
    skip_method: Annotated[
        SkipMethodChoice | None, _choice("How --skip chooses; damage searches for longer. Default: cosine.")
    ] = None
    calibration: Annotated[
        Path | None, _option("FILE", "Choose what to skip on this text, not the built-in one.")
    ] = None
    draft: Annotated[
        str | None, _option("MODEL|self|lookup", "Guess tokens ahead, and verify them. Lossless.")
    ] = None
    tree_size: Annotated[
        int | None,
        _option("TOKENS", "The tokens that a pass verifies. Default: from the measured cost of a pass."),
    ] = None


def settings(**options: object) -> "Settings":
    from ntbench.arguments import make_settings

    return make_settings(lambda name: f"--{name.replace('_', '-')}", **options)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter whose default is a dataclass into one option for each of its fields."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {}
    parameters = []
    for parameter in signature.parameters.values():
        if is_dataclass(group := parameter.default):
            groups[parameter.name] = group
            parameters += [
                inspect.Parameter(
                    one.name, parameter.kind, default=getattr(group, one.name), annotation=one.type
                )
                for one in fields(group)
            ]
        else:
            parameters.append(parameter)

    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = replace(group, **{one.name: values.pop(one.name) for one in fields(group)})
        command(**values)

    flat.__doc__ = command.__doc__
    flat.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
