import pytest

from ntbench.common.sizes import MIB
from ntbench.engine.models import open_model
from ntbench.engine.sources.nvme import drives, source
from ntbench.engine.staging import writer
from tests.engine.sources.nvme.simulator import Iommu, SimulatedDrive
from tests.engine.staging.images import Images
from tests.models import tiny_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Its embedding table is longer than the longest command."""
    return open_model(
        tiny_model(tmp_path_factory.mktemp("models") / "m.gguf", layers=1, vocabulary=4500, tied=True)
    )


@pytest.fixture
def bind(model, tmp_path, monkeypatch):
    """Stages the model over simulated drives, each given by its properties, and binds them."""
    bound = {}
    monkeypatch.setattr(drives, "Container", lambda: Iommu(bound))
    monkeypatch.setattr(source, "marked_addresses", lambda: sorted(bound))
    monkeypatch.setattr(writer, "measure_bandwidths", lambda volumes, _: [2.0, 1.0])

    def bind(*properties, staged=True):
        new = []
        for options in map(dict, properties):
            address = f"ffff:{len(bound):02x}:00.0"
            image = images.new(address, 16 * MIB, options.pop("block_bytes", 512))
            bound[address] = SimulatedDrive(address, image, **options)
            new.append(bound[address])
        if staged:
            writer.stage_model(model, [drive.image for drive in new], [drive.image for drive in new])
        return new

    with Images(tmp_path) as images:
        yield bind
    for drive in bound.values():
        assert drive.faults == []
        assert drive.iommu is None, "the drive was never released"
