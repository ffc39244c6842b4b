"""What `ntbench stage` refuses before it holds any drive. The guest tests have the rest."""

import pytest

from ntbench.cli import stage
from ntbench.cli.stage import write
from ntbench.common.errors import InputError, RefusedError
from ntbench.hostprep.drives.inventory import Drive


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {}, "Name a model and a drive"),
        (["Tiny"], {"remove": True}, "Name a model and a drive"),
        ([], {"list_": True, "verify": True}, "--list and --verify do not go together"),
        (["Tiny", "drive"], {"remove": True, "erase": ["S"]}, "--remove and --erase do not go together"),
        (["missing.gguf"], {"verify": True}, r"missing\.gguf"),
    ],
)
def test_a_wrong_form_is_explained(arguments, options, message):
    with pytest.raises(InputError, match=message):
        stage.command(arguments, **options)


@pytest.mark.parametrize(
    ("devices", "erase", "message"),
    [
        (["a", "a"], [], "named twice"),
        (["a"], ["OTHER"], "No drive that you named has the serial number 'OTHER'"),
        (["nameless"], [""], "No drive that you named has the serial number ''"),
        (["a", "b"], ["TWIN"], "Several drives have the serial number 'TWIN'"),
    ],
)
def test_a_doubt_about_which_drive_is_meant_stops_it(tiny, monkeypatch, devices, erase, message):
    serials = {"a": "TWIN", "b": "TWIN", "nameless": ""}
    monkeypatch.setattr(write, "find_drive", lambda _, name: Drive(name, "nvme", serial=serials[name]))
    monkeypatch.delattr(write, "claim")
    with pytest.raises((InputError, RefusedError), match=message):
        stage.command([str(tiny.paths[0]), *devices], erase=erase, yes=True)
