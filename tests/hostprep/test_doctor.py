from dataclasses import replace
from pathlib import Path

import pytest

from ntbench.hostprep.doctor.description import describe_storage, describe_system
from ntbench.hostprep.doctor.diagnosis import diagnose
from ntbench.hostprep.host.facts import Contents, DirectRead, Nvidia, PartitionContents, Process, UnknownError
from ntbench.hostprep.host.view import LiveHost
from tests.hostprep import boot_trees
from tests.hostprep.trees import RTX_3090, Tree

BRIDGE, DISPLAY = "0x060400", "0x030000"


def check(tree, name):
    return next(finding for finding in diagnose(tree.host()).checks if finding.id == name)


def change(tree, question, **fields):
    tree.facts[question, ""] = replace(tree.facts[question, ""], **fields)


def test_a_host_that_answers_nothing_gives_unknowns(tmp_path):
    class Silent(LiveHost):
        def answer(self, question, subject=""):
            raise UnknownError("no")

    diagnosis = diagnose(Silent())
    assert {finding.status for finding in diagnosis.checks if finding.id != "cgroup"} == {"unknown"}
    assert describe_system(host=Silent()).cpu is None
    assert describe_storage(tmp_path, Silent()).kind == "unknown"


@pytest.mark.parametrize(
    ("cuda", "capability", "packages", "nvrtc", "failing", "fix"),
    [
        (12090, 86, {"cupy-cuda12x": "14.2.0"}, (12,), None, None),
        (13000, 86, {"cupy-cuda12x": "14.2.0"}, (12, 13), None, None),
        (13000, 86, {}, (), "cupy", ".[cuda13]"),
        (12040, 86, {"cupy-cuda13x": "14.2.0"}, (13,), "cupy", ".[cuda12]"),
        (13000, 61, {"cupy-cuda13x": "14.2.0"}, (13,), "cupy", ".[cuda12]"),
        (13000, 86, {"cupy-cuda12x": "14.2.0", "cupy-cuda13x": "14.2.0"}, (12,), "cupy", "pip uninstall"),
        (13000, 86, {"cupy-cuda13x": "14.2.0"}, (12,), "nvrtc", "==13.*"),
        (11080, 86, {"cupy-cuda12x": "14.2.0"}, (12,), "cuda", "ubuntu-drivers"),
    ],
)
def test_tells_whether_driver_card_cupy_and_nvrtc_fit(tree, cuda, capability, packages, nvrtc, failing, fix):
    change(tree, "nvidia", cuda=cuda, cards=(replace(RTX_3090, compute_capability=capability),))
    change(tree, "software", packages=packages, nvrtc=nvrtc)
    diagnosis = diagnose(tree.host())
    failures = {finding.id: finding.fix for finding in diagnosis.checks if finding.status == "fail"}
    assert list(failures) == ([failing] if failing else [])
    assert not failing or fix in failures[failing]
    assert diagnosis.backends[1].ready == (not failing)


def test_tells_a_missing_gpu_from_a_missing_driver(tree):
    tree.facts["nvidia", ""] = Nvidia()
    assert check(tree, "nvidia_driver").status == "warn"
    tree.write(f"{tree.pci(RTX_3090.address, DISPLAY)}/vendor", "0x10de\n")
    boot_trees.efi_variable(tree, "SecureBoot", b"\1")
    assert "Secure Boot is on" in check(tree, "nvidia_driver").fix


@pytest.mark.parametrize(
    ("slot", "status", "reached"), [((16, 16), "pass", "4.0 x16"), ((8, 8), "warn", "3.0 x8")]
)
def test_judges_a_gpus_pcie_link_by_its_slot_not_by_its_idle_speed(tree, slot, status, reached):
    tree.pci("0000:00:01.0", BRIDGE, best=slot)
    tree.pci(RTX_3090.address, DISPLAY, ("0000:00:01.0",), best=(16, 16), now=(2.5, slot[1]))
    finding = check(tree, "gpu_link")
    assert (finding.status, f"PCIe {reached} up to the root port" in finding.seen) == (status, True)


@pytest.mark.parametrize(
    ("slot", "now", "status"),
    [
        ((8, 16), (2.5, 16), "pass"),
        ((16, 16), (2.5, 2), "unknown"),
        ((16, 16), (16, 4), "warn"),
        ((16, 4), (2.5, 2), "warn"),
    ],
    ids=["an older slot", "narrow while idle", "narrow under load", "a narrow slot"],
)
def test_advises_another_slot_only_for_missing_lanes(tree, slot, now, status):
    tree.pci("0000:00:01.0", BRIDGE, best=slot)
    tree.pci(RTX_3090.address, DISPLAY, ("0000:00:01.0",), best=(16, 16), now=now)
    finding = check(tree, "gpu_link")
    assert (finding.status, "x16 slot" in (finding.fix or "")) == (status, status == "warn")


def test_finds_the_slow_uplink_of_a_chipset_above_a_drive(tree):
    root, upstream, downstream = "0000:00:01.2", "0000:05:00.0", "0000:06:04.0"
    tree.pci(root, BRIDGE, best=(16, 8))
    tree.pci(upstream, BRIDGE, (root,), best=(8, 4))
    tree.pci(downstream, BRIDGE, (root, upstream))
    address = tree.drive(above=(root, upstream, downstream))
    finding = check(tree, f"drive_link:{address}")
    assert "capable of PCIe 4.0 x4; PCIe 3.0 x4 (3.94 GB/s)" in finding.seen
    assert root in finding.fix
    assert describe_storage(address, tree.host()).link_limit_bytes_per_s == pytest.approx(3.938e9, rel=1e-3)


def test_follows_the_kernel_arguments_from_off_through_setup_to_the_reboot(tmp_path):
    tree = boot_trees.grub(tmp_path, {boot_trees.DEFAULTS: 'GRUB_CMDLINE_LINUX="intel_iommu=off"\n'})
    tree.write("/proc/cmdline", "ro intel_iommu=off")
    assert check(tree, "iommu_kernel").seen == "turned off by intel_iommu=off"
    assert check(tree, "kernel_arguments").fix == "sudo ntbench setup --apply"
    tree.write(boot_trees.DEFAULTS, 'GRUB_CMDLINE_LINUX="intel_iommu=on"\n')
    assert check(tree, "kernel_arguments").fix.startswith("sudo reboot")
    tree.write("/proc/cmdline", "ro intel_iommu=on")
    assert check(tree, "kernel_arguments").status == "pass"


@pytest.mark.parametrize(
    ("trial", "status", "ready"),
    [
        (DirectRead("zfs", reached_drive=False), "warn", True),
        (DirectRead("fuse", "not supported"), "fail", False),
    ],
)
def test_names_a_file_system_on_which_o_direct_does_not_work(tree, trial, status, ready):
    tree.facts["direct_read", ""] = trial
    assert (check(tree, "direct_io").status, diagnose(tree.host()).sources[1].ready) == (status, ready)
    assert trial.file_system in check(tree, "direct_io").seen


def test_a_real_read_in_memory_does_not_count_as_direct():
    assert not LiveHost(models=Path("/dev/shm")).direct_read().reached_drive


def test_warns_of_a_tight_cgroup_and_a_small_memlock_limit(tree):
    tree.write("/proc/self/cgroup", "0::/job\n")
    tree.write("/sys/fs/cgroup/job/memory.max", f"{4 * 2**30}\n")
    tree.facts["process", ""] = Process(False, "", 8 * 2**20, ())
    assert (check(tree, "cgroup").status, check(tree, "memlock").status) == ("warn", "warn")


@pytest.mark.parametrize(
    ("kernel", "driver", "met"),
    [("6.17.0", "550.144.03", False), ("6.17.0", "550.163.01", True), ("6.17.0", "565.77", False),
     ("6.17.0", "580.65.06", True), ("6.8.0", "535.54.03", True)],
)  # fmt: skip
def test_knows_which_drivers_need_ntransformers_patch(tree, kernel, driver, met):
    tree.write("/proc/sys/kernel/osrelease", kernel)
    change(tree, "nvidia", driver=driver)
    assert next(r.met for r in diagnose(tree.host()).ntransformer if "follow_pfn" in r.wants) is met


@pytest.mark.parametrize("version", [1, 2])
def test_lists_a_bound_drive_from_the_frozen_journal_and_not_from_a_newer_one(tree, version):
    address = "0000:02:00.0"
    tree.pci(address, "0x010802", driver="vfio-pci")
    sample = (Path(__file__).with_name("samples") / f"bind-v{version}.json").read_text()
    tree.write(f"/run/ntbench/bind-{address}.json", sample)
    drive = diagnose(tree.host()).drives[0]
    assert (drive.verdict, drive.title) == ("bound", f"{address} (Samsung SSD 990 PRO 2TB, 2 TB)")
    assert "cut short" in diagnose(tree.host()).sources[-1].note
    tree.write(f"/run/ntbench/bind-{address}.json", sample.replace(f'version": {version}', 'version": 3'))
    assert "format version 3" in diagnose(tree.host()).drives[0].reasons[0]


def test_describes_the_drives_beneath_an_array_without_serial_numbers(tmp_path):
    tree = Tree(tmp_path)
    for index in (0, 1):
        tree.drive(index, Contents(partitions=(PartitionContents(1, "other"),)))
        tree.stack(f"nvme{index}n1p1", "md0")
    tree.mount("/dev/md0", "/models", "xfs")
    storage = describe_storage(Path("/models/llama.gguf"), tree.host())
    assert (storage.kind, storage.file_system, storage.link) == (
        "physical",
        "xfs",
        "PCIe 4.0 x4 + PCIe 4.0 x4",
    )
    assert storage.link_limit_bytes_per_s == pytest.approx(15.75e9, rel=1e-3)
    assert tree.path(str(storage.temperature_file)).read_text() == "41850\n"
    assert "S7KHNJ0W" not in repr((storage, describe_system(host=tree.host())))
    tree.append("/proc/cpuinfo", "flags\t: fpu hypervisor\n")
    storage = describe_storage(Path("/models/llama.gguf"), tree.host())
    assert (storage.kind, storage.link_limit_bytes_per_s) == ("virtual", None)
