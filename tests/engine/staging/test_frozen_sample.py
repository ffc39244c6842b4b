"""A model as version 1 of the layout striped it over two drives. Never write this sample again."""

import os

from ntbench.common.progress import silent
from ntbench.engine.staging.search import Survey, check_fresh
from ntbench.engine.staging.verifier import damaged_spares, damaged_tensors
from ntbench.engine.staging.volume import read_volume
from tests.engine.staging.images import frozen_sample, some_extents


def test_drives_of_version_1_still_serve_their_model(images, tmp_path):
    model, contents = frozen_sample(tmp_path)
    volumes = []
    for block_bytes, content in contents.items():
        device = images.new(str(block_bytes), len(content), block_bytes)
        os.pwrite(device.descriptor, content, 0)
        volumes.append(read_volume(device))

    staged = Survey(volumes).find(model, "drive", "")
    check_fresh(model, staged.staging)
    assert (staged.staging.name, staged.staging.shares_bytes) == ("Tiny", (8192, 4096))
    assert damaged_tensors(staged, silent) == damaged_spares(volumes[0]) == damaged_spares(volumes[1]) == []
    for extent in some_extents(model, 20):
        runs, lead_bytes = staged.locate(extent)
        pages = b"".join(staged.drives[run.drive].read(run.offset, run.size_bytes) for run in runs)
        assert (
            pages[lead_bytes:][: extent.size_bytes]
            == model.paths[0].read_bytes()[extent.offset :][: extent.size_bytes]
        )
