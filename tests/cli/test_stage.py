"""What `ntbench stage` refuses before it holds any drive, and its dry run. The guest tests have the rest."""

import os
import re
from contextlib import contextmanager

import pytest

from ntbench.cli import stage
from ntbench.cli.stage import write
from ntbench.common.errors import InputError, RefusedError
from ntbench.common.sizes import MIB
from ntbench.common.staged_drive import PARTITION_START_BYTES
from ntbench.hostprep.drives.claim import Claim
from ntbench.hostprep.drives.inventory import Drive, NamespaceDevice
from tests.engine.staging.images import flip_bit


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {}, "Name a model and a drive"),
        (["Tiny"], {"remove": True}, "Name a model and a drive"),
        ([], {"list_": True, "verify": True}, "--list and --verify do not go together"),
        (["Tiny", "drive"], {"remove": True, "erase": ["S"]}, "--remove and --erase do not go together"),
        ([], {"list_": True, "dry_run": True}, "--list only reads"),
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


@pytest.fixture
def image(tmp_path, monkeypatch):
    """An image file in the place of a drive that has passed the guards."""
    path = tmp_path / "nvme9n1"
    path.touch()
    os.truncate(path, 32 * MIB)
    drive = Drive(
        "ffff:ff:00.0", "nvme", serial="S1", namespaces=(NamespaceDevice(path.name, 1, 32 * MIB, 512),)
    )

    @contextmanager
    def claim(device, purpose, *, erase_serial, writable):
        held = Claim(drive, purpose, erase_serial, tmp_path)
        held.descriptors[path.name] = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
        held.foreign_data, held.recheck = ("nvme9n2 holds NTFS",) * bool(erase_serial), lambda: None
        yield held
        held.release()

    monkeypatch.setattr(write, "find_drive", lambda *_: drive)
    monkeypatch.setattr(write, "claim", claim)
    return path


def test_a_dry_run_shows_what_would_be_written_and_erased_and_writes_nothing(tiny, image, capsys):
    def dry_run(**options):
        before = image.read_bytes()
        capsys.readouterr()
        stage.command(arguments, dry_run=True, **options)
        assert image.read_bytes() == before
        printed = capsys.readouterr().out
        assert printed.endswith("Nothing was changed.\n")
        return printed

    arguments, title = [str(tiny.paths[0]), "nvme9n1"], f"{tiny.name} {tiny.quantization}"
    planned = dry_run()
    assert "All of it is taken for models" in planned
    stage.command(arguments, yes=True)
    size = re.search("read all (.+) back", capsys.readouterr().out)[1]
    assert f"{title} ({size}) will be written" in planned
    assert "earlier copy is replaced" in dry_run(yes=True)
    title += f" ({tiny.fingerprint[:12]})"
    assert f"DESTROYED.\n  nvme9n2 holds NTFS\n  the staged model {title}\n" in dry_run(erase=["S1"])
    assert f"{title} will be taken off" in dry_run(remove=True)
    flip_bit(image, PARTITION_START_BYTES)
    assert "staged models that cannot be listed" in dry_run(erase=["S1"])
