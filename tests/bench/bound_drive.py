"""Loaded by the tests' workers: an "nvme" drive appears, which is the model's own file."""

from ntbench.engine import assembly
from ntbench.engine.planning import probes
from ntbench.engine.sources import inventory

_open_source = assembly.open_source
_describe_drives = inventory.describe_drives
_DRIVE = inventory.DriveDescription("Test drive", "ffff:ff:00.0", True)

inventory.describe_drives = lambda model, name, progress: (
    (_DRIVE,) if name == "nvme" else _describe_drives(model, name, progress)
)
assembly.open_source = probes.open_source = lambda name, *rest: _open_source(
    "direct" if name == "nvme" else name, *rest
)
