"""Has Typer read numbers and choices with the readers that profiles use."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.models import OptionInfo, ParameterInfo

from ntbench.common import values
from ntbench.common.errors import InputError


def parser(read: values.Reader) -> values.Reader:
    def parse(text: object) -> object:
        try:
            return read(text) if isinstance(text, str) else text  # a default comes through here too
        except InputError as error:
            raise typer.BadParameter(f"{error.cause} {error.fix}") from error

    return parse


def with_our_parsers(command: Callable[..., None]) -> Callable[..., None]:
    """Give each parameter that names no parser the one for its type."""
    for parameter in inspect.signature(command).parameters.values():
        if get_origin(parameter.annotation) is Annotated:
            kind, info = get_args(parameter.annotation)
            if not info.parser:
                _set_parser(info, get_args(kind)[0] if type(None) in get_args(kind) else kind)
    return command


def _set_parser(info: ParameterInfo, kind: Any) -> None:
    bounds: tuple[Any, Any] = info.min, info.max
    if kind is int:
        info.parser, info.metavar = parser(values.whole_number(*bounds)), info.metavar or "N"
    elif kind is float and bounds == (None, None):
        info.parser, info.metavar = parser(values.number), info.metavar or "X"
    elif get_origin(kind) is Literal:
        info.parser = parser(values.choice(kind))
        info.metavar = f"<{'|'.join(get_args(kind))}>" if isinstance(info, OptionInfo) else info.metavar
        info.autocompletion = lambda: list(get_args(kind))


def with_parameters(
    wrapper: Callable[..., None], command: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Have Typer take `wrapper` for `command`, with other parameters."""
    wrapper.__doc__ = command.__doc__
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
