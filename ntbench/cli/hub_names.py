"""Lets every MODEL of a command be a name on the Hugging Face hub. The command itself gets paths."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from ntbench.cli.confirm import confirm_download
from ntbench.cli.parsing import with_parameters
from ntbench.engine.hub import HubName, locate

_DRAFT = "MODEL|self|lookup"
# By their names in the help. They are read as text, since a Path loses the ./ that marks it as no hub name.
_TYPES = {"MODEL": str, "[MODEL]": str | None, "[MODEL]...": list[str] | None, _DRAFT: str | None}
_Yes = Annotated[bool, typer.Option("--yes", help="Do not ask before a large download.")]


def find_model(model: str, yes: bool) -> Path:
    if not HubName.parse(model):
        return Path(model)
    from ntbench.cli.terminal import progress_bars

    with ExitStack() as stack:
        bars = []

        def confirm(title: str, size_bytes: int, folder: Path) -> None:
            confirm_download(title, size_bytes, folder, yes)
            bars.append(stack.enter_context(progress_bars()))  # earlier, they would draw over the question

        return locate(model, lambda *state: bars[0](*state), confirm)


def with_hub_names(command: Callable[..., None]) -> Callable[..., None]:
    parameters = dict(inspect.signature(command).parameters)
    models: dict[str, str] = {}
    for name, parameter in parameters.items():
        if get_origin(parameter.annotation) is Annotated:
            info = get_args(parameter.annotation)[1]
            if info.metavar in _TYPES:
                models[name] = info.metavar
                parameters[name] = parameter.replace(annotation=Annotated[_TYPES[info.metavar], info])
    if not models:
        return command
    parameters["yes"] = inspect.Parameter(
        "yes", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Yes
    )

    def with_paths(yes: bool, **values: Any) -> None:
        for name, metavar in models.items():
            if isinstance(given := values[name], list):
                values[name] = [find_model(one, yes) for one in given]
            elif metavar == _DRAFT:
                values[name] = str(find_model(given, yes)) if given and HubName.parse(given) else given
            elif given is not None:
                values[name] = find_model(given, yes)
        command(**values)

    return with_parameters(with_paths, command, list(parameters.values()))
