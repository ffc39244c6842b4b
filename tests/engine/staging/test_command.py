"""What `ntbench stage` refuses before it holds any drive. The guest tests have the rest."""

import pytest

from ntbench.cli import stage
from ntbench.cli.stage import write
from ntbench.common.errors import InputError, RefusedError
from ntbench.engine.staging.catalog import choose_staging
from ntbench.engine.staging.writer import stage_model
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
def test_a_doubt_about_which_drive_is_meant_stops_it(model, monkeypatch, devices, erase, message):
    serials = {"a": "TWIN", "b": "TWIN", "nameless": ""}
    monkeypatch.setattr(write, "find_drive", lambda _, name: Drive(name, "nvme", serial=serials[name]))
    monkeypatch.delattr(write, "claim")
    with pytest.raises((InputError, RefusedError), match=message):
        stage.command([str(model.paths[0]), *devices], erase=erase, yes=True)


def test_a_model_to_remove_is_named_by_file_name_or_fingerprint(images, model, other_model):
    device = images.new()
    stagings = [
        stage_model(model, [device], [device]).staging,
        stage_model(other_model, [device], []).staging,
    ]
    for wanted in str(model.paths[0]), "tiny q8_0", model.fingerprint[:6].upper():
        assert choose_staging(stagings, wanted).fingerprint == model.fingerprint
    for wanted, message in ("Tiny", "several"), (model.fingerprint[:2], "none"), ("", "none"):
        with pytest.raises(InputError, match=f"names {message} of the models"):
            choose_staging(stagings, wanted)
