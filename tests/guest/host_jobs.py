"""What the host preparation tests run inside the guest."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from ntbench.common.staged_drive import MAGIC, PARTITION_START_BYTES
from ntbench.hostprep import records
from ntbench.hostprep.drives.claim import STAGING, claim
from ntbench.hostprep.drives.journal import Binding
from tests.guest import agent

PRELOAD = (
    __name__,
    "tests.hostprep.interruptions",
    "ntbench.hostprep.bind.binding",
    "ntbench.hostprep.doctor.diagnosis",
    "ntbench.hostprep.setup.transaction",
    "ntbench.hostprep.doctor.snapshot",
    "ntbench.hostprep.doctor.description",
)
UNTOUCHED = {"driver": "nvme", "override": "(null)", "power": ["on", "1"], "files": [], "nodes": []}
with suppress(ValueError):  # builds the validator once: under emulation it would take seconds in every fork
    records.validate(Binding, {})


def hold_open(path):
    os.open(path, os.O_RDONLY)
    print("holding", flush=True)
    signal.pause()


def ntbench_with_root_at(folder, *arguments):
    os.chroot(folder)
    agent.ntbench(*arguments)


def write(device, offset, content):
    with Path(device).open("r+b", buffering=0) as drive:
        os.pwrite(drive.fileno(), content, offset)
        os.fsync(drive.fileno())


def write_magic(device):
    write(device, PARTITION_START_BYTES, MAGIC)


def erase(device, serial):
    """Does what `stage --erase` does first. Returns what was destroyed, or the refusal."""
    try:
        with claim(device, STAGING, erase_serial=serial, writable=True) as held:
            held.recheck()
            held.erase_signatures()
            return held.foreign_data
    except Exception as error:
        return error


def rights(*paths):
    return ["r" * os.access(path, os.R_OK) + "w" * os.access(path, os.W_OK) for path in paths]


def as_version_1_left_it(address, sample):
    """Keep only the journal's fields that the sample has. That version left d3cold_allowed alone."""
    journal = Path(f"/run/ntbench/bind-{address}.json")
    fields = json.loads(journal.read_text()) | {"format_version": 1}
    journal.write_text(json.dumps({name: fields[name] for name in json.loads(sample)}))
    Path("/sys/bus/pci/devices", address, "d3cold_allowed").write_text("1")


def state(address):
    """All that `bind` changes for one drive."""
    device = Path("/sys/bus/pci/devices", address)
    return {
        "driver": (device / "driver").resolve().name,
        "override": (device / "driver_override").read_text().strip(),
        "power": [(device / name).read_text().strip() for name in ("power/control", "d3cold_allowed")],
        "files": sorted(path.name for path in Path("/run/ntbench").rglob("*") if path.is_file()),
        "nodes": sorted(path.name for path in Path("/dev/vfio").glob("[0-9]*")),
    }
