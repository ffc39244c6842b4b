"""Signatures that the real tools wrote into image files."""

import os
import subprocess

import pytest

from ntbench.common.files import opened
from ntbench.common.staged_drive import MAGIC, PARTITION_TYPE
from ntbench.hostprep.host.facts import Contents
from ntbench.hostprep.host.probes import contents
from tests import needs

MIB = 2**20


@pytest.fixture
def image(tmp_path):
    with (path := tmp_path / "drive.img").open("wb") as file:
        file.truncate(16 * MIB)
    return path


def write(image, offset, content):
    with opened(image, os.O_WRONLY) as descriptor:
        os.pwrite(descriptor, content, offset)


def partition(image, script):
    subprocess.run([needs.program("sfdisk"), "-q", image], input=script.encode(), check=True)


def make_ext4(image, offset):
    command = [needs.program("mkfs.ext4"), "-qF", "-E", f"offset={offset},nodiscard", image, "1500k"]
    subprocess.run(command, check=True, capture_output=True)


def kinds(holder):
    return {signature.kind for signature in holder.signatures}


def test_a_drive_of_zeros_or_of_ones_is_blank(image):
    assert contents.examine(image) == Contents()
    write(image, 0, b"\xff" * 16 * MIB)
    assert contents.examine(image) == Contents()


@pytest.mark.parametrize("offset", [0, MIB + 77, 9 * MIB, 16 * MIB - 1])
def test_finds_data_at_either_end_and_between(image, offset):
    write(image, offset, b"x")
    assert contents.examine(image).data_at_bytes == offset


@pytest.mark.parametrize("size", [512, 3 * MIB + 512, 2 * 10**12 + 512, 2**47])
def test_samples_lie_within_the_drive_and_stay_few(size):
    ranges = contents.sampled_ranges(size)
    assert all(start >= 0 and start + length <= size for start, length in ranges)
    assert sum(length for _, length in ranges) < 8 * MIB


def test_knows_an_efi_partition_in_an_mbr_and_in_a_gpt_that_only_its_backup_describes(image):
    partition(image, "label: dos\n,,ef\n")
    assert contents.examine(image).partitions[0].kind == "efi"
    write(image, 0, bytes(512))
    partition(image, "label: gpt\n,,U\n")
    write(image, 0, bytes(MIB))
    assert contents.examine(image).partitions[0].kind == "efi"


def test_a_staged_drive_is_ours_only_while_nothing_else_is_on_it(image):
    partition(image, f"label: gpt\n2048,,{PARTITION_TYPE}\n")
    write(image, MIB, MAGIC)
    write(image, 16 * MIB - 512, bytes(512))  # a kill may leave no backup table
    assert contents.examine(image).is_staged
    write(image, MIB, b"ciphertext")
    assert contents.examine(image).is_foreign
    write(image, MIB, MAGIC)
    write(image, 4096 - 10, b"SWAPSPACE2")
    write(image, 64 * 1024 + 64, b"_BHRfS_M")
    assert "btrfs" in kinds(contents.examine(image))
    assert contents.examine(image).is_foreign


def test_erasing_reaches_the_signatures_inside_partitions(image):
    partition(image, "label: gpt\n2048,4M\n,\n")
    make_ext4(image, 5 * MIB)
    assert kinds(contents.examine(image).partitions[1]) == {"ext4"}
    with opened(image, os.O_RDWR) as descriptor:
        contents.erase(descriptor)
    assert contents.examine(image) == Contents()
    assert not subprocess.run([needs.program("blkid"), "-p", "-O", "5M", image], capture_output=True).stdout
