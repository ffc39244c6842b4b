"""Drives that are somebody's, built for real and offered to `bind --yes`. test_without_iommu.py has more."""

import signal

import pytest

from ntbench.common.errors import RefusedError
from ntbench.common.staged_drive import PARTITION_TYPE
from tests.guest import host_jobs
from tests.guest.machine import MIB
from tests.guest.refusals import SPARE, assert_refused, prepared

pytestmark = pytest.mark.guest

TWIN = "SPARE-0002"


def assert_not_erased(guest, serial=SPARE):
    before = guest.digest(serial)
    assert isinstance(guest.call(host_jobs.erase, guest.address(serial), serial), RefusedError)
    assert guest.digest(serial) == before


def test_refuses_root_on_lvm_inside_luks(workstation):
    make = """
        gpt ,; luks ${D}p1; unlock ${D}p1 cryptroot; volume /dev/mapper/cryptroot
        ext4 /dev/vg0/root; mount /dev/vg0/root /disk
        for top in dev proc sys run usr lib; do mkdir /disk/$top; mount --rbind /$top /disk/$top; done
    """
    unmake = "umount -R /disk; dmsetup remove vg0-root cryptroot; rm -r /dev/vg0"
    with prepared(workstation, make, unmake) as device:
        chain = f"{device[5:]}p1 → LUKS cryptroot → LVM vg0/root → mounted at /\n"
        assert_refused(
            workstation, "it is the boot drive", chain, run=(host_jobs.ntbench_with_root_at, "/disk")
        )


IDLE = {
    "NTFS": ("gpt ,; mkntfs -q -Q -L Games ${D}p1", 'p1 holds NTFS "Games"'),
    "ext4": ("ext4 $D", 'holds ext4 "photos"'),
    "inactive LVM": ("lvm pvcreate $D", "holds an LVM volume"),
    "closed LUKS": ("luks $D", "holds a LUKS volume"),
    "no signature": ("printf data | dd of=$D bs=1M seek=17 conv=fsync", "there is data at offset 17 MiB"),
    "our partition and another": (f"gpt ',8M,{PARTITION_TYPE}\\n,'", "p2 is a partition"),
    "a file system in our partition": (f"gpt ,,{PARTITION_TYPE}; ext4 ${{D}}p1", "p1 holds ext4"),
}


@pytest.mark.parametrize("case", IDLE)
def test_refuses_idle_data_until_it_is_erased_by_serial_number(workstation, case):
    make, cause = IDLE[case]
    with prepared(workstation, make) as device:
        assert_refused(workstation, "it holds data", cause, "--erase SERIAL")
        assert any(cause in seen for seen in workstation.call(host_jobs.erase, device, SPARE))
        assert workstation.call(host_jobs.erase, device, SPARE) == ()


def test_erasing_needs_the_serial_number_of_this_very_drive(workstation):
    with prepared(workstation, "ext4 $D") as device:
        before = workstation.digest(SPARE)
        assert "its serial number is not" in str(workstation.call(host_jobs.erase, device, TWIN))
        assert workstation.digest(SPARE) == before


def test_allows_a_drive_with_only_our_staged_models(workstation):
    with prepared(workstation, f"gpt 2048,,{PARTITION_TYPE}") as device:
        workstation.call(host_jobs.write_magic, device)
        workstation.call(host_jobs.write, device, 17 * MIB, b"weights")
        assert workstation.ntbench("bind", device, "--dry-run").returncode == 0
        assert "yes       staged source" in workstation.ntbench("doctor").stdout


@pytest.mark.parametrize("node", ["/dev/nvme{0}n1", "/dev/ng{0}n1", "/dev/nvme{0}"])
def test_refuses_a_drive_that_a_process_holds_open(workstation, node):
    path = node.format(workstation.device(SPARE).removeprefix("/dev/nvme").removesuffix("n1"))
    holder = workstation.start(host_jobs.hold_open, path)
    holder.expect("holding")
    try:
        assert_refused(workstation, f"{path} is held open by python", f"(process {holder.pid})")
    finally:
        holder.signal(signal.SIGKILL)
        holder.wait()


def test_refuses_when_only_the_other_namespace_is_in_use(workstation):
    with prepared(
        workstation, "ext4 $D; mount $D /disk", "umount /disk", "TWO-SPACES", namespace=2
    ) as second:
        first = workstation.device("TWO-SPACES", 1)
        assert_refused(workstation, f"{second[5:]} → mounted at /disk", serial="TWO-SPACES", device=first)


def test_sees_a_mount_through_native_multipath(workstation):
    with prepared(workstation, "ext4 $D; mount $D /disk", "umount /disk", "MULTIPATH") as device:
        assert "nvme-subsystem" in workstation.sh(f"readlink /sys/block/{device[5:]}")
        assert_refused(workstation, f"{device[5:]} → mounted at /disk", serial="MULTIPATH")


def test_refuses_a_shared_iommu_group_and_names_the_drives_that_would_do(workstation):
    mate = workstation.address("CROWDED-2")
    message = assert_refused(workstation, f"shares its IOMMU group with {mate}", serial="CROWDED-1")
    offered = message.partition("Drives that can be bound: ")[2].partition(". ")[0].split(", ")
    assert {*offered} == {workstation.device(serial) for serial in (SPARE, TWIN, "TWO-SPACES", "MULTIPATH")}


def test_refuses_a_drive_that_cannot_be_read(workstation):
    assert_refused(workstation, "cannot tell", "cannot be read", serial="FAILING")
    assert_not_erased(workstation, "FAILING")


def test_refuses_with_a_containers_partial_view(workstation):
    workstation.sh("touch /.dockerenv")
    try:
        assert_refused(workstation, "cannot tell", "marks a container")
    finally:
        workstation.sh("rm /.dockerenv")


def test_refuses_what_is_not_a_whole_nvme_drive(workstation):
    assert_refused(workstation, "/dev/vda is not an NVMe drive", device="/dev/vda")
    assert_refused(workstation, "00:00.0 is not an NVMe drive", device="00:00.0")
    with prepared(workstation, "gpt ,") as device:
        assert "is a partition" in str(workstation.call(host_jobs.erase, f"{device}p1", SPARE))
