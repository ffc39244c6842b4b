"""A host with no IOMMU. `stage` works there and `bind` does not, and both refuse each drive in use."""

import json

import pytest

from tests.guest import host_jobs, nvme_jobs
from tests.guest.harness import boot
from tests.guest.machine import Drive, Machine
from tests.guest.refusals import MOUNTED, SPARE, UUID, assert_refused, prepared
from tests.models import tiny_model

pytestmark = pytest.mark.guest

MODEL = "/scratch/model.gguf"
STAGE_AND_ERASE = ("stage", MODEL, "--erase", SPARE)


@pytest.fixture(scope="module")
def guest():
    preload = (*host_jobs.PRELOAD, *nvme_jobs.PRELOAD)
    with boot(Machine((Drive(SPARE, size_mib=24),), iommu=False, scratch_mib=8, preload=preload)) as guest:
        model = tiny_model(guest.shared / "model.gguf", layers=2)
        guest.sh(f"mkdir /disk /boot /efi; modprobe -a loop dm-mod; cp {model} {MODEL}; sync")
        yield guest


def test_a_blank_drive_is_staged_and_gives_the_files_tokens_but_is_not_bound(guest):
    with prepared(guest, "") as device:
        before = guest.digest(SPARE)
        assert "will be written to it" in guest.ntbench("stage", MODEL, device, "--dry-run").stdout
        assert guest.digest(SPARE) == before
        staged = guest.ntbench("stage", MODEL, device, "--yes")
        assert f"--source nvme cannot use {device}: it has no IOMMU" in staged.stdout, staged
        from_file, from_drive = guest.call(nvme_jobs.tokens_from, MODEL, ("direct", "staged"))
        assert from_drive == from_file
        run = guest.ntbench("run", MODEL, "-p", "Once", "-n", 2, "--ram", "1M", "--source", "staged")
        assert run.returncode == 0 and "no effect" not in run.stderr, run
        assert_refused(guest, "VFIO cannot take it", "it has no IOMMU")


def test_doctor_says_why_no_drive_can_be_bound(guest):
    report = json.loads(guest.ntbench("doctor", "--json", as_user=True).stdout)
    assert next(check for check in report["checks"] if check["id"] == "iommu_kernel")["status"] == "warn"
    assert report["drives"][0]["verdict"] == "refused"


def test_stage_refuses_data_without_the_serial_number_and_a_view_from_a_container_with_it(guest):
    with prepared(guest, "ext4 $D", "rm -f /.dockerenv"):
        assert_refused(guest, "it holds data", 'holds ext4 "photos"', command=("stage", MODEL))
        guest.sh("touch /.dockerenv")
        assert_refused(guest, "cannot tell", "marks a container", command=STAGE_AND_ERASE)


IN_USE = {
    "boot": (
        "gpt ,; ext4 ${D}p1; mount ${D}p1 /boot",
        "umount /boot",
        "the boot drive.\n",
        "mounted at /boot",
    ),
    "EFI folder on a loop file": (
        f"{MOUNTED}; truncate -s 4M /disk/h; ext4 /disk/h; mount -o loop /disk/h /efi",
        "umount /efi /disk",
        "the boot drive",
        "/disk/h → loop device loop0 → mounted at /efi",
    ),
    "mounted partition": (MOUNTED, "umount /disk", "in use", "p1 → mounted at /disk", "sudo umount /disk"),
    "swap file": (
        f"{MOUNTED}; fallocate -l 1M /disk/s; chmod 600 /disk/s; mkswap -q /disk/s; swapon /disk/s",
        "swapoff /disk/s; umount /disk",
        "swap file /disk/s",
        "sudo swapoff /disk/s",
    ),
    "swap partition": ("gpt ,; mkswap -q ${D}p1; swapon ${D}p1", "swapoff ${D}p1", "p1 → active swap"),
    "active LVM": ("volume $D", "dmsetup remove vg0-root; rm -r /dev/vg0", "→ LVM vg0/root", "lvchange -an"),
    "open LUKS": (
        "luks $D; unlock $D vault",
        "dmsetup remove vault",
        "→ LUKS vault",
        "cryptsetup close vault",
    ),
    "md member": (
        "modprobe raid1; mdadm -q --create /dev/md0 --run -l1 -n2 --assume-clean $D missing; sleep 0.3",
        "mdadm -q --stop /dev/md0",
        "→ RAID md0",
    ),
    "dm-multipath": (
        "modprobe -a dm-multipath dm-round-robin; dmsetup create mpatha --uuid mpath-eui.1 "
        '--table "0 8192 multipath 2 queue_mode bio 0 1 1 round-robin 0 1 1 $D 1"',
        "dmsetup remove mpatha",
        "→ dm-multipath mpatha",
    ),
    "bcache": (
        "modprobe bcache; make-bcache -B $D; echo $D > /sys/fs/bcache/register; sleep 0.3",
        "echo 1 > /sys/block/bcache0/bcache/stop\n"
        "while [ -e /sys/block/${D#/dev/}/bcache ]; do sleep 0.1; done",
        "→ bcache bcache0",
    ),
    "second member of a btrfs": (
        "modprobe btrfs; truncate -s 64M /tmp/first; losetup /dev/loop2 /tmp/first\n"
        "mkfs.btrfs -q --mixed -d single -m single /dev/loop2 $D; mount -o device=$D /dev/loop2 /disk",
        "umount /disk; losetup -d /dev/loop2; rm /tmp/first",
        "→ btrfs member → mounted at /disk",
    ),
    "mounted in another namespace": (
        'ext4 $D; unshare -m sh -c "mount $D /disk; sync; touch /tmp/up; exec sleep 999" &\n'
        "echo $! > /tmp/pid; until rm /tmp/up 2>&-; do sleep 0.1; done",
        "nsenter -m -t $(cat /tmp/pid) umount /disk; kill $(cat /tmp/pid)",
        "in use",
        "another mount namespace",
    ),
    "lazily unmounted": (
        "ext4 $D; mount $D /disk; cd /disk; sleep 999 & echo $! > /tmp/pid; cd; umount -l /disk",
        "kill $(cat /tmp/pid); until blkdiscard $D 2>&-; do sleep 0.1; done",
        "in use",
        "a lazy unmount",
    ),
    "loop device on the raw drive": ("losetup /dev/loop3 $D", "losetup -d /dev/loop3", "→ loop device loop3"),
    "fstab by UUID": (
        f"gpt ,; ext4 ${{D}}p1; echo 'UUID={UUID} /data ext4 noauto' > /etc/fstab",
        "rm /etc/fstab",
        "configuration names it",
        "p1 is named in /etc/fstab",
    ),
    "fstab by path, though blank": (
        'echo "$D /data ext4" > /etc/fstab',
        "rm /etc/fstab",
        "named in /etc/fstab",
    ),
    "crypttab": (
        'luks $D; echo "vault UUID=$(cryptsetup luksUUID $D) none" > /etc/crypttab',
        "rm /etc/crypttab",
        "named in /etc/crypttab",
    ),
    "root=": (
        f"ext4 $D; echo root=UUID={UUID} > /tmp/args; mount --bind /tmp/args /proc/cmdline",
        "umount /proc/cmdline",
        "the boot drive",
        "the kernel argument root=",
    ),
    "resume=": (
        "mkswap -q -L nap $D; echo resume=LABEL=nap > /tmp/args; mount --bind /tmp/args /proc/cmdline",
        "umount /proc/cmdline",
        "the kernel argument resume=",
    ),
    "idle EFI partition": (
        "gpt ',8M,U\\n,'; mkfs.vfat ${D}p1",
        "",
        "another system's boot drive",
        "p1 is an EFI",
    ),
}


@pytest.mark.parametrize("case", IN_USE)
def test_bind_refuses_a_drive_in_use_and_no_serial_number_unlocks_it_for_stage(guest, case):
    make, unmake, *causes = IN_USE[case]
    with prepared(guest, make, unmake):
        for command in ("bind",), STAGE_AND_ERASE:
            message = assert_refused(guest, *causes, command=command)
            assert "--erase" not in message
            assert "VFIO" not in message.partition("\n")[0]
