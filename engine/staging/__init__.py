"""Writes models to a raw drive, and finds and verifies them there. docs/nvme.md gives the layout."""

from ntbench.engine.staging.block_device import BlockDevice, BlockReader, direct_io
from ntbench.engine.staging.catalog import StagedModel
from ntbench.engine.staging.search import Survey
from ntbench.engine.staging.verifier import verify_models
from ntbench.engine.staging.volume import read_volume
from ntbench.engine.staging.writer import check_room, remove_named, stage_model, staged_bytes

__all__ = [
    "BlockDevice", "BlockReader", "StagedModel", "Survey", "check_room", "direct_io", "read_volume",
    "remove_named", "stage_model", "staged_bytes", "verify_models",
]  # fmt: skip
