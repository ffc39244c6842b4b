"""A model on compressed btrfs, under a real kernel."""

import pytest

from tests.guest import storage_jobs
from tests.guest.refusals import prepared

pytestmark = pytest.mark.guest


def test_only_compressed_weights_get_a_warning_on_btrfs(workstation):
    make = """
        modprobe btrfs; mkfs.btrfs -q --mixed $D; mount -o compress=zstd $D /disk
        yes token | head -c 512K >/tmp/vocabulary; head -c 2M /dev/urandom >/tmp/weights
        mkdir /disk/split /disk/plain
        cat /tmp/vocabulary /tmp/weights >/disk/model.gguf
        cp /tmp/vocabulary /disk/split/1.gguf; cp /tmp/weights /disk/split/2.gguf
        cp /tmp/vocabulary /disk/compressible.gguf
        chattr +m /disk/plain && cp --reflink=never /disk/compressible.gguf /disk/plain
    """
    with prepared(workstation, make, "umount /disk; rm /tmp/vocabulary /tmp/weights"):
        names = ("model.gguf", "split", "compressible.gguf", "plain")
        ratings = workstation.call(storage_jobs.rate_direct_io, [f"/disk/{name}" for name in names])
    assert [rating.status for rating in ratings] == ["pass", "pass", "warn", "pass"]
    assert "chattr +m" in ratings[2].fix
