"""What the NVMe tests run inside the guest."""

import os
import signal
import sys
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

from ntbench.common.errors import UnavailableError
from ntbench.common.sizes import MIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.llm import LLM
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from ntbench.engine.sources.inventory import describe_drives
from ntbench.engine.sources.nvme.controller import Controller
from ntbench.engine.sources.nvme.source import open_nvme
from ntbench.engine.sources.staged import open_staged
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.volume import DATA_START, MANIFEST_OFFSETS
from tests.engine.staging.images import check_reads, some_extents
from tests.guest import agent

PRELOAD = (
    __name__,
    "tokenizers",
    "ntbench.cli.stage.write",
    "ntbench.cli.stage.read",
    "ntbench.hostprep.bind.binding",
    "ntbench.cli.loading",
    "ntbench.arguments",
)
_SOURCES = {"nvme": open_nvme, "staged": open_staged}


def read_every_tensor(path, source_name):
    """Check the bytes that a source brings. Return what it counted, over what was asked for."""
    model, buffer = open_model(Path(path)), HostBuffer(4 * MIB)
    extents = some_extents(model, 10)
    with _SOURCES[source_name](model, buffer) as source:
        model.paths[0].read_bytes()  # into the page cache, before the kernel's count is taken
        before = source.counted_bytes()
        check_reads(source, buffer, model, extents)
        return (source.counted_bytes() - before) / sum(extent.size_bytes for extent in extents)


def tokens_from(path, source_names):
    """Four tokens from each source, which must have had weights to read."""
    tokens = []
    for name in source_names:
        with LLM(
            open_model(Path(path)), Settings(backend="cpu", ram_bytes=MIB, source=name, context=16)
        ) as llm:
            tokens.append(tuple(chain(*llm.passes([5, 6], 4, ignore_stop=True))))
            assert llm.engine.plan.tier_bytes("drive") and len(tokens[-1]) == 4
            assert not llm.engine.model.config.experts or llm.engine.expert_counts().drive_reads
    return tokens


def impatiently(*arguments):
    Controller.io_timeout_s, Controller.interval_s = 0.5, 0.05
    agent.ntbench(*map(str, arguments))


def read_with_warnings(path, once_open=lambda: None):
    model, buffer = open_model(Path(path)), HostBuffer(4 * MIB)
    with open_nvme(model, buffer) as source:
        once_open()
        check_reads(source, buffer, model, some_extents(model, 10))
        return list(source.warnings())


def read_through_a_stall(path):
    """Wait for a line of input before reading, and for another before the reset."""
    reset, io_timeout_s = Controller.reset, Controller.io_timeout_s

    def lose_patience():
        input("open")
        Controller.io_timeout_s = 0.25

    def reset_when_told(controller):
        Controller.io_timeout_s = io_timeout_s
        input("stalled")
        reset(controller)

    Controller.reset = reset_when_told
    return read_with_warnings(path, lose_patience)


def staged_drives(path):
    return describe_drives(open_model(Path(path)), "staged")


def open_with_a_ring_of(size_bytes, path):
    """Return what the nvme source says when it cannot start."""
    try:
        open_nvme(open_model(Path(path)), HostBuffer(size_bytes)).close()
    except UnavailableError as error:
        return str(error)
    return None


def compare_without_report(*arguments):
    """Emulation takes a minute to draw a report, and seconds for each probe and each import of the driver."""
    from ntbench.bench import comparison

    workers, more = comparison.Workers, (describe_drives.__module__, "tests.bench.short_probes")
    comparison.Workers = lambda preload, timeout_s: workers([*preload, *more], timeout_s)
    sys.modules["ntbench.reports.page"] = SimpleNamespace(write_report=lambda *_: None)
    agent.ntbench("compare", *map(str, arguments))


def stage_until_killed(step, *arguments):
    """Run `stage`, and die just before its first write to the named part of the drive."""
    write_from = BlockDevice.write_from

    def write(device, offset, pages):
        places = {
            "backup table": device.size_bytes - MIB <= offset,
            "tensors": DATA_START <= offset < device.size_bytes - MIB,
            "first manifest": offset == MANIFEST_OFFSETS[0],
            "second manifest": offset == MANIFEST_OFFSETS[1],
        }
        if places[step]:
            os.kill(os.getpid(), signal.SIGKILL)
        write_from(device, offset, pages)

    BlockDevice.write_from = write
    agent.ntbench("stage", *arguments)
