"""Plans on the machines that people own: little RAM, a desktop on the card, an idle link, a RAM disk."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pynvml
import pytest

from ntbench.common.errors import InputError, UnavailableError
from ntbench.common.limits import MemoryLimit, read_live
from ntbench.common.sizes import GIB, MIB
from ntbench.engine.assembly import open_engine
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.models import open_model
from ntbench.engine.planning import machine, make_forecast, make_plans, measure_bandwidths, probes, resolve
from ntbench.engine.settings import Settings
from ntbench.engine.sources.files import file_system_of
from tests.bench import fake_nvml
from tests.engine.fake_gpu import FakeGpu
from tests.engine.placements import exercise, logits_of
from tests.models import tiny_model

CPU = Settings(backend="cpu", threads=1)
KV_BYTES_PER_TOKEN = 2048


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("limits") / "tiny.gguf", context=2**24))


def limit_ram(monkeypatch, size_bytes):
    monkeypatch.setattr(machine, "cgroup_memory", lambda: MemoryLimit(size_bytes, size_bytes))


def card(monkeypatch, *, generation=4, lanes=16, slot_lanes=16, display=False, clients=0, capability=(8, 6)):
    """An RTX 3090 with 20 GiB free, as NVML and sysfs show it."""
    answers = {
        "nvmlDeviceGetMemoryInfo": {"free": 20 * GIB},
        "nvmlDeviceGetPciInfo_v3": {"busId": fake_nvml.ADDRESS.encode()},
        "nvmlDeviceGetMaxPcieLinkGeneration": {"value": 4},
        "nvmlDeviceGetMaxPcieLinkWidth": {"value": 16},
        "nvmlDeviceGetCurrPcieLinkGeneration": {"value": generation},
        "nvmlDeviceGetCurrPcieLinkWidth": {"value": lanes},
        "nvmlDeviceGetDisplayActive": {"value": display},
        "nvmlDeviceGetMaxClockInfo": {"value": 9751},
        "nvmlDeviceGetMemoryBusWidth": {"value": 384},
    }
    fake_nvml.install(monkeypatch, answers=answers)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda handle: [object()] * clients)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda handle: capability)
    sysfs = {"/sys/bus/pci/devices/0000:01:00.0/../max_link_width": f"{slot_lanes}\n"}
    monkeypatch.setattr(machine, "read_live", sysfs.get)
    monkeypatch.setattr(machine, "find_spec", lambda name: object())


@pytest.mark.parametrize(
    ("desktop", "margin_bytes"), [({}, 128 * MIB), ({"display": True}, GIB), ({"clients": 1}, GIB)]
)
def test_a_desktop_keeps_a_gibibyte_of_vram(monkeypatch, model, desktop, margin_bytes):
    card(monkeypatch, **desktop)
    for settings in (Settings(), Settings(vram_bytes=24 * GIB)):
        assert resolve(settings).vram_bytes == 20 * GIB - margin_bytes
    notes = make_forecast(model, Settings(), measure=False).notes
    assert any("A desktop runs" in note for note in notes) == bool(desktop)


@pytest.mark.parametrize(
    ("link", "lanes_under_load"),
    [
        ({"generation": 1, "lanes": 2}, 16),
        ({"generation": 1, "lanes": 2, "slot_lanes": 4}, 4),
        ({"generation": 4, "lanes": 8}, 8),
    ],
    ids=["idle", "idle in a narrow slot", "busy"],
)
def test_the_link_is_rated_by_its_width_under_load(monkeypatch, link, lanes_under_load):
    card(monkeypatch, **link)
    assert machine.find_gpu().rated_pcie_bytes_per_s == pytest.approx(lanes_under_load * 1.969e9, rel=1e-3)


@pytest.mark.parametrize(
    ("lack", "cause"), [("an old card", "capability 6.1"), ("CuPy", "CuPy is not"), ("VRAM", "too small")]
)
def test_a_plan_says_what_a_run_would_refuse(monkeypatch, model, lack, cause):
    card(monkeypatch, capability=(6, 1) if lack == "an old card" else (8, 6))
    if lack == "CuPy":
        monkeypatch.setattr(machine, "find_spec", lambda name: None)
    settings = Settings(vram_bytes=80 * GIB, context=2**24 if lack == "VRAM" else 2048, batch=8)
    with pytest.raises((InputError, UnavailableError), match=cause):
        make_plans(model, resolve(settings))
    notes = make_forecast(model, settings, measure=False).notes
    assert any("would be refused" in note and cause in note for note in notes)


def test_the_kv_cache_is_counted_against_free_ram(monkeypatch, model):
    limit_ram(monkeypatch, 200 * MIB)
    with open_engine(model, replace(CPU, context=1024)) as short:
        budget_bytes = short.settings.ram_bytes
    long = replace(CPU, context=65536)
    with open_engine(model, long) as engine:
        assert budget_bytes - engine.settings.ram_bytes == (65536 - 1024) * KV_BYTES_PER_TOKEN
        assert make_forecast(model, long, measure=False).settings.ram_bytes == engine.settings.ram_bytes


def test_run_and_plan_refuse_a_kv_cache_that_does_not_fit(monkeypatch, model):
    limit_ram(monkeypatch, 200 * MIB)
    settings, cause = replace(CPU, context=131072), "256 MiB for a KV cache of 131072 tokens"
    with pytest.raises(InputError, match=cause), open_engine(model, settings):
        pass
    with pytest.raises(InputError, match=cause):
        make_forecast(model, settings, measure=False)
    elsewhere = make_forecast(model, replace(settings, ram_bytes=GIB), measure=False)
    assert any("would be refused" in note and cause in note for note in elsewhere.notes)


def test_every_probe_keeps_to_the_free_ram_and_vram(monkeypatch, model):
    gpu, sizes, vram_sizes = FakeGpu().install(monkeypatch), [], []
    monkeypatch.setattr(
        machine, "find_gpu", lambda: machine.Gpu("Full", 1600 * MIB, 13, 1, 1, has_desktop=True)
    )
    monkeypatch.setattr(
        gpu, "measure_memory_bandwidth", lambda most_bytes: vram_sizes.append(most_bytes) or 1
    )
    monkeypatch.setattr(probes, "_DRIVE_PROBE_S", 0.01)
    allocate = HostBuffer.__init__
    monkeypatch.setattr(HostBuffer, "__init__", lambda self, size: sizes.append(size) or allocate(self, size))
    limit_ram(monkeypatch, 40 * MIB)
    assert all(vars(measure_bandwidths(model, Settings(threads=1))).values())
    assert max(sizes) <= 20 * MIB
    assert vram_sizes == [(1600 - 1024 - 448) * MIB]


@pytest.mark.parametrize("limit_bytes", [0, MIB], ids=["nothing", "only the ring"])
def test_memory_that_cannot_be_pinned_gives_the_same_logits_and_a_warning(monkeypatch, model, limit_bytes):
    gpu = FakeGpu(pin_limit_bytes=limit_bytes).install(monkeypatch)
    settings = Settings(context=64, batch=8, resident_share=0.1, ram_share=0.7)
    with open_engine(model, settings) as engine:
        assert np.array_equal(exercise(engine.sequence), logits_of(model, "cpu"))
        assert [warning.partition(":")[0] for warning in engine.warnings()] == ["Unpinned memory"]
        assert gpu.pinned_bytes == (engine.plan.host_ring_bytes if limit_bytes else 0)
    assert (gpu.pinned_bytes, gpu.unpinned_bytes) == (0, 0)
    FakeGpu().install(monkeypatch)
    with open_engine(model, settings) as engine:
        assert not list(engine.warnings())


@pytest.mark.slow
def test_tmpfs_is_no_drive(ntbench, model):
    if file_system_of(Path("/dev/shm")) != "tmpfs":
        pytest.skip("there is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(shutil.copy(model.paths[0], folder))
        printed = ntbench("plan", path, "--backend", "cpu", "--ram", "1M").stdout
        with open_engine(open_model(path), replace(CPU, resident_share=0, source="mmap")) as engine:
            [warning] = engine.warnings()
    assert "No drive: the model is on tmpfs" in printed
    assert "by the drive" not in printed
    assert warning.startswith("No drive:")


@pytest.fixture
def in_small_cgroup():
    """Options that start a command in a real memory cgroup of 300 MB, beneath the one that we are in."""
    groups = dict(line.split(":", 2)[1:] for line in read_live("/proc/self/cgroup").splitlines())
    parent = (
        f"/sys/fs/cgroup/memory{groups['memory']}" if "memory" in groups else f"/sys/fs/cgroup{groups['']}"
    )
    group = Path(parent, f"ntbench-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error.strerror}")
    try:
        limit = group / ("memory.limit_in_bytes" if "memory" in groups else "memory.max")
        if not limit.exists():
            pytest.skip("the memory controller is not delegated")
        limit.write_text("300000000")
        yield {"preexec_fn": lambda: (group / "cgroup.procs").write_text("0")}
    finally:
        group.rmdir()


@pytest.mark.slow
def test_nothing_is_killed_in_a_small_cgroup(ntbench, model, in_small_cgroup):
    model_on_cpu = (model.paths[0], "--backend", "cpu")
    planned = ntbench("plan", *model_on_cpu, "--ram", "16M", "--json", **in_small_cgroup)
    assert json.loads(planned.stdout)["rates"]["ram_bytes_per_s"] > 0
    refused = ntbench("run", *model_on_cpu, "--context", "200000", "--prompt", "a", **in_small_cgroup)
    assert (refused.returncode, "KV cache of 200000 tokens" in refused.stderr) == (2, True)
