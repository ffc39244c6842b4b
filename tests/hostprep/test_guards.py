"""The cases that the guest's kernel cannot build. Each is judged live and again from its snapshot."""

import shutil

import pytest

from ntbench.common.errors import InputError, RefusedError
from ntbench.hostprep.doctor.diagnosis import diagnose
from ntbench.hostprep.doctor.snapshot import load_snapshot, save_snapshot
from ntbench.hostprep.drives.claim import BINDING, STAGING
from ntbench.hostprep.drives.guards import Cause, refusals
from ntbench.hostprep.drives.inventory import find_drive
from ntbench.hostprep.host.facts import Contents, Opener, PartitionContents, Signature, UnknownError

GPT = (Signature("gpt"), Signature("PMBR"))
FS_UUID, PART_UUID = "3f1c9a52-7be0-4c11-9d55-0a8e6f2b7c41", "b7e2d1c0-55aa-4e0f-8c3d-9f1e2a3b4c5d"


def holding(kind, label="data"):
    return Contents(
        GPT, (PartitionContents(1, "other", PART_UUID, "My Data", (Signature(kind, FS_UUID, label),)),), 510
    )


def judge(tree):
    """The first drive's verdict, as one text."""
    live = diagnose(host := tree.host()).drives[0]
    save_snapshot(host, tree.root / "snapshot.json")
    replayed = diagnose(load_snapshot(tree.root / "snapshot.json")).drives[0]
    assert (replayed.summary, len(replayed.reasons)) == (live.summary, len(live.reasons))
    return "\n".join((live.summary, *live.reasons, *live.fixes))


def gravest_cause(tree):
    """`stage --erase` goes on only if this is `Cause.DATA`."""
    return refusals(find_drive(host := tree.host(), "/dev/nvme0n1"), host, STAGING.guards)[0].cause


def test_allows_a_blank_drive_and_never_calls_it_empty(tree):
    tree.drive()
    assert judge(tree) == "may be bound: no signature was found, and all samples are blank"


@pytest.mark.parametrize(
    ("point", "expected"),
    [
        ("/", "the boot drive\nnvme0n1p1 → ZFS pool rpool → mounted at /"),
        ("/srv", "in use\nnvme0n1p1 → ZFS pool rpool → mounted at /srv"),
        (None, "in use\nnvme0n1p1 → ZFS pool rpool\nsudo zpool export rpool"),
    ],
)
def test_refuses_a_member_of_an_imported_zfs_pool(tree, point, expected):
    tree.drive(contents=holding("zfs_member", "rpool"))
    tree.write("/proc/spl/kstat/zfs/rpool/state", "ONLINE\n")
    if point:
        tree.mount("rpool/ROOT/ubuntu", point, "zfs")
    assert expected in judge(tree)


def test_an_exported_zfs_pool_is_only_data(tree):
    tree.drive(contents=holding("zfs_member", "backup"))
    tree.write("/proc/spl/kstat/zfs/rpool/state", "ONLINE\n")
    assert 'it holds data\nnvme0n1p1 holds a ZFS member "backup"' in judge(tree)


def behind_vmd(tree):
    tree.pci("0000:00:0e.0", "0x010400", driver="vmd")
    return tree.drive(address="10000:e1:00.0", above=("0000:00:0e.0", "pci10000:e0", "10000:e0:06.0"))


def without_iommu(tree):
    shutil.rmtree(tree.path("/sys/class/iommu"))
    return tree.drive()


def in_a_shared_group(tree):
    address, network_card = tree.drive(), tree.pci("0000:05:00.0", "0x020000", driver="igc")
    tree.link(f"/sys/bus/pci/devices/{address}/iommu_group/devices/0000:05:00.0", network_card)
    return address


CHANGES = {
    "blank": (lambda tree: None, set()),
    "root": (lambda tree: tree.mount("/dev/nvme0n1", "/"), {Cause.BOOT}),
    "mounted": (lambda tree: tree.mount("/dev/nvme0n1", "/srv"), {Cause.IN_USE}),
    "claimed": (lambda tree: tree.facts.update({("busy", "/dev/nvme0n1"): True}), {Cause.IN_USE}),
    "SR-IOV": (
        lambda tree: tree.write("/sys/class/block/nvme0n1/../../../sriov_numvfs", "2"),
        {Cause.IN_USE},
    ),
    "named": (lambda tree: tree.write("/etc/fstab", "/dev/nvme0n1 /srv ext4\n"), {Cause.NAMED}),
    "unreadable": (lambda tree: tree.without_root(), {Cause.UNKNOWN}),
    "data": (
        lambda tree: tree.facts.update({("contents", "/dev/nvme0n1"): Contents(data_at_bytes=0)}),
        {Cause.DATA},
    ),
}


@pytest.mark.parametrize("place", [behind_vmd, without_iommu, in_a_shared_group])
@pytest.mark.parametrize("change", CHANGES)
def test_what_vfio_cannot_take_is_refused_by_bind_alone_and_all_else_by_stage_too(tree, place, change):
    address, (make, causes) = place(tree), CHANGES[change]
    make(tree)
    drive = find_drive(host := tree.host(), address)
    by_stage, by_bind = (refusals(drive, host, purpose.guards) for purpose in (STAGING, BINDING))
    assert {refusal.cause for refusal in by_stage} == causes
    assert [refusal.cause for refusal in by_bind if refusal not in by_stage] == [Cause.UNFIT]


def test_refuses_a_drive_behind_intel_vmd(tree):
    address = behind_vmd(tree)
    assert "it is behind Intel VMD" in judge(tree)
    assert find_drive(tree.host(), "10000:E1:00.0").address == address


def test_refuses_root_on_lvm_inside_luks_on_md(tree):
    tree.drive(contents=holding("linux_raid_member"))
    tree.stack("nvme0n1p1", "md0")
    tree.stack("md0", "dm-0", name="md0_crypt", uuid="CRYPT-LUKS2-0123456789abcdef0123456789abcdef-md0_crypt")
    tree.stack("dm-0", "dm-1", name="ubuntu--vg-root", uuid="LVM-aBcD")
    tree.mount("/dev/dm-1", "/")
    assert judge(tree).splitlines() == [
        "may not be bound: it is the boot drive",
        "nvme0n1p1 → RAID md0 → LUKS md0_crypt → LVM ubuntu-vg/root → mounted at /",
    ]


@pytest.mark.parametrize("point", ["/boot", "/boot/efi", "/usr", "/home"])
def test_refuses_what_the_system_needs_to_start_as_the_boot_drive(tree, point):
    tree.drive(contents=holding("ext4"))
    tree.mount("/dev/nvme0n1p1", point)
    assert judge(tree).endswith(f"it is the boot drive\nnvme0n1p1 → mounted at {point}")


def test_refuses_the_second_device_of_a_btrfs_root(tree):
    tree.drive(0, holding("btrfs"))
    tree.drive(1, holding("btrfs"))
    for member in ("nvme0n1p1", "nvme1n1p1"):
        tree.link(f"/sys/fs/btrfs/{FS_UUID}/devices/{member}", f"/sys/class/block/{member}")
    tree.mount("/dev/nvme1n1p1", "/", "btrfs", "rw,subvol=/@")
    assert "the boot drive\nnvme0n1p1 → btrfs member → mounted at /" in judge(tree)


def test_refuses_the_drive_beneath_a_live_systems_overlay(tree):
    tree.drive(contents=holding("vfat"))
    tree.block("loop0", **{"loop/backing_file": "/cdrom/casper/filesystem.squashfs"})
    tree.mount("/cow", "/", "overlay", "rw,lowerdir=/rofs,upperdir=/cow/upper")
    tree.mount("/dev/nvme0n1p1", "/cdrom", "vfat")
    tree.mount("/dev/loop0", "/rofs", "squashfs")
    assert "the boot drive" in judge(tree)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/fstab", f'UUID="{FS_UUID.upper()}" /data ext4 noauto'),
        ("/etc/fstab", f"\ufeff\tPARTUUID={PART_UUID}\t/data\text4\r\n"),
        ("/etc/fstab", r"PARTLABEL=My\040Data /data ext4"),
        ("/etc/fstab", r"/dev/disk/by-partlabel/My\x20Data /data ext4"),
        ("/etc/fstab", "LABEL=data /data ext4"),
        ("/etc/fstab", f"/dev/disk/by-uuid/{FS_UUID} /data ext4"),
        ("/etc/fstab", "/dev/disk/by-id/nvme-Samsung_S7KHNJ0W123456X-part1 /data ext4"),
        ("/etc/crypttab", f"vault /dev/sdb /vault.key:UUID={FS_UUID} luks"),
        ("/etc/crypttab", "vault /dev/sdb none luks,header=/dev/nvme0n1p1"),
        ("/etc/systemd/system/data.mount", f"[Mount]\nWhat=UUID={FS_UUID}\n"),
        ("/etc/initramfs-tools/conf.d/resume", f"RESUME=UUID={FS_UUID}\n"),
        ("/proc/cmdline", f"ro rd.luks.uuid=luks-{FS_UUID}"),
        ("/proc/cmdline", f"ro cryptdevice=UUID={FS_UUID}:vault"),
        ("/sys/kernel/config/nvmet/subsystems/a/namespaces/1/device_path", "/dev/nvme0n1\n"),
    ],
)
def test_refuses_a_drive_however_the_configuration_spells_it(tree, path, text):
    tree.drive(contents=holding("ext4"))
    tree.link("/dev/disk/by-id/nvme-Samsung_S7KHNJ0W123456X-part1", "/dev/nvme0n1p1")
    tree.write(path, text)
    assert "configuration names it" in judge(tree)


@pytest.mark.parametrize("kind", ["LVM2_member", "crypto_LUKS", "linux_raid_member", "isw_raid_member"])
def test_cannot_tell_whether_an_absent_fstab_entry_lies_in_an_inactive_container(tree, kind):
    tree.drive(contents=holding(kind))
    tree.write("/etc/fstab", "/dev/vg0/backup /backup ext4 noauto\ntmpfs /tmp tmpfs\n")
    assert "/etc/fstab names a device that is absent" in judge(tree)
    assert gravest_cause(tree) is Cause.UNKNOWN
    tree.write("/dev/vg0/backup", "")
    assert gravest_cause(tree) is Cause.DATA


def test_a_comment_or_another_drive_in_fstab_is_no_reason(tree):
    tree.drive()
    tree.write("/etc/fstab", "# /dev/nvme0n1 /old ext4\n\n/dev/nvme0n10 /data ext4\nLABEL= /x ext4\n")
    assert "may be bound" in judge(tree)


@pytest.mark.parametrize(
    "question",
    [
        ("file", "/etc/fstab"), ("file", "/proc/swaps"), ("file", "/proc/self/mountinfo"), ("process", ""),
        ("folder", "/sys/class/block/nvme0n1/holders"), ("openers", ""), ("busy", "/dev/nvme0n1"),
        ("contents", "/dev/nvme0n1"), ("target", "/sys/bus/pci/devices/0000:02:00.0/iommu_group"),
    ],
)  # fmt: skip
def test_refuses_when_any_question_goes_unanswered(tree, question):
    tree.drive()
    tree.facts[question] = UnknownError("Input/output error")
    assert "cannot tell whether it is safe\nInput/output error" in judge(tree)


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("nvme/nvme0/state", "resetting", "its controller is resetting"),
        ("nvme/nvme0/nvme0n1/size", "0", "cannot read the format of nvme0n1"),
        ("nvme/nvme0/ng0n2/dev", "239:1", "/dev/ng0n2 has no block device"),
        ("sriov_numvfs", "2", "virtual functions"),
    ],
)
def test_refuses_a_drive_that_it_cannot_see_whole(tree, file, text, expected):
    tree.write(f"/sys/bus/pci/devices/{tree.drive()}/{file}", text)
    assert expected in judge(tree)


def test_udevs_own_glance_at_a_drive_is_no_use(tree):
    tree.drive()
    tree.facts["openers", ""] = (Opener(7, "(udev-worker)", "char/240:0"),)
    assert "may be bound" in judge(tree)
    tree.facts["openers", ""] = (Opener(7, "smartd", "char/240:0"),)
    assert "held open by smartd (process 7)" in judge(tree)


def test_without_root_it_clears_no_drive_but_still_names_an_efi_partition(tree):
    tree.drive(contents=Contents(GPT, (PartitionContents(1, "efi"),)))
    tree.without_root()
    number = tree.path("/sys/class/block/nvme0n1p1/dev").read_text().strip()
    tree.write(f"/run/udev/data/b{number}", "E:ID_PART_ENTRY_TYPE=c12a7328-f81f-11d2-ba4b-00a0c93ec93b\n")
    assert "another system's boot drive" in judge(tree)
    tree.drive(1)
    tree.without_root()
    assert diagnose(tree.host()).drives[1].verdict == "unknown"


def test_a_label_cannot_steer_the_terminal(tree):
    tree.drive(contents=holding("ext4", "\x1b[2J"))
    assert "\x1b" not in judge(tree)


@pytest.mark.parametrize(
    "name", ["/dev/nvme1n1", "nvme1n1", "/dev/nvme1", "/dev/by-id", "03:00.0", "00000000:03:00.0"]
)
def test_finds_a_drive_under_each_of_its_names(tree, name):
    tree.drive(0)
    address = tree.drive(1)
    tree.link("/dev/by-id", "/dev/nvme1n1")
    assert find_drive(tree.host(), name).address == address


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("", InputError), ("nvme9n1", InputError), ("/dev/nvme0n1p1", InputError), ("09:00.0", InputError),
        ("/tmp/nvme0n1", RefusedError), ("/dev", RefusedError), ("x" * 5000, RefusedError),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_takes_no_other_name_for_a_drive(tree, name, error):
    tree.drive(contents=holding("ext4"))
    tree.write("/tmp/nvme0n1", "")
    with pytest.raises(error):
        find_drive(tree.host(), name)
