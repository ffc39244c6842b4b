"""The list of commands. A command imports what it needs when it runs, so that `--help` stays quick."""

from importlib import import_module
from typing import Annotated

import typer

from ntbench.cli.hub_names import with_hub_names
from ntbench.cli.parsing import with_our_parsers
from ntbench.common.version import __version__

# Each command is the function `command` of the module with its name.
_COMMANDS = (
    "doctor", "selftest", "compare", "report", "profiles", "plan", "run", "chat", "serve",
    "import_", "synth", "setup", "stage", "bind", "unbind",
)  # fmt: skip

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for _name in _COMMANDS:
    _command = import_module(f"ntbench.cli.{_name}").command
    app.command(_name.rstrip("_"))(with_hub_names(with_our_parsers(_command)))


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ntbench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run and measure language models that are larger than the GPU."""
