"""`ntbench stage`: put models on spare drives, and list, verify or remove them."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from ntbench.cli.hub_names import find_model
from ntbench.common.errors import InputError
from ntbench.engine.hub import HubName, locate_cached

_FORMS = """The forms are:
  ntbench stage MODEL DEVICE... [--erase SERIAL] [--dry-run] [--yes]
  ntbench stage --list [DEVICE...]
  ntbench stage --verify [MODEL] [DEVICE...]
  ntbench stage --remove MODEL DEVICE... [--dry-run] [--yes]"""


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL DEVICE...",
            help="A GGUF file or a hub name, and the drive for it. Over several drives it is striped.",
            show_default=False,
        ),
    ] = None,
    list_: Annotated[
        bool, typer.Option("--list", help="Show what is staged. Needs no MODEL or DEVICE.")
    ] = False,
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Read it all back against its checksums. Needs no MODEL or DEVICE."),
    ] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Take MODEL off: a file, or a name or fingerprint from --list.")
    ] = False,
    erase: Annotated[
        list[str] | None,
        typer.Option(metavar="SERIAL", help="Destroy all that the DEVICE with this serial number holds."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. The guards still apply.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run the guards, and show what would be written and erased.")
    ] = False,
) -> None:
    """Write a model to a spare NVMe drive, for the staged and nvme sources. Needs root.

    A boot drive and a drive in use are refused, and no flag overrides that. A drive with other data
    is refused without --erase.
    """
    given = arguments or []
    modes = {"--list": list_, "--verify": verify, "--remove": remove, "--erase": erase}
    if len(chosen := [name for name, value in modes.items() if value]) > 1:
        raise InputError(f"{' and '.join(chosen)} do not go together.", _FORMS)
    if list_ or verify:
        if dry_run:
            raise InputError(f"{chosen[0]} only reads, so it takes no --dry-run.", _FORMS)
        from ntbench.cli.stage.read import list_or_verify

        model = locate_cached(given.pop(0)) if given and _names_a_model(given[0]) else None
        list_or_verify(model, given, verify=verify)
        return
    if len(given) < 2:
        raise InputError("Name a model and a drive.", _FORMS)
    from ntbench.cli.stage import write

    if remove:
        write.remove(_file_or_title(given[0]), given[1:], yes=yes, dry_run=dry_run)
    else:
        path = locate_cached(given[0]) if dry_run else find_model(given[0], yes)
        write.stage(path, given[1:], erase or [], yes=yes, dry_run=dry_run)


def _file_or_title(argument: str) -> str:
    """A staged model's own name can look like a hub name."""
    if HubName.parse(argument):
        with suppress(InputError):
            return str(locate_cached(argument))
    return argument


def _names_a_model(argument: str) -> bool:
    if HubName.parse(argument):
        return True
    return argument.lower().endswith(".gguf") or os.path.isfile(argument) or os.path.isdir(argument)  # noqa: PTH112, PTH113
