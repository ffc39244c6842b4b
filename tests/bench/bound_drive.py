"""Loaded by the tests' workers: an "nvme" drive appears, which is the model's own file."""

from ntbench.bench.workers import jobs
from ntbench.engine import assembly
from ntbench.engine.sources.nvme import source
from ntbench.engine.staging.drive import DriveDescription

_open_source = assembly.open_source

source.describe_nvme = lambda model, progress: (DriveDescription("Test drive", "ffff:ff:00.0", True),)
assembly.open_source = jobs.open_source = lambda name, *rest: _open_source(
    "direct" if name == "nvme" else name, *rest
)
