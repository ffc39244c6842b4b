"""A model's open files, the errors of reading them, and the kernel's count of the bytes read."""

import os
import re
import resource
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.files import changed_error, opened
from ntbench.engine.gguf.tensor import Extent


def kernel_read_bytes() -> int:
    """The bytes that this process has made the kernel fetch from a drive. Cache hits do not count."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def _mount_of(path: Path) -> Any:
    real_path = path.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if real_path.is_relative_to(mount.mountpoint)
    ]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)


def file_system_of(path: Path) -> str:
    return mount.fstype if (mount := _mount_of(path)) else "unknown"


def ram_disk_warning(paths: Sequence[Path]) -> str | None:
    """For a model whose files are in RAM, where reading them says nothing of a drive."""
    for mount in filter(None, map(_mount_of, paths)):
        is_ram_device = re.fullmatch(r"/dev/z?ram\d+(p\d+)?", mount.device)
        if is_ram_device or mount.fstype in ("tmpfs", "devtmpfs", "ramfs"):
            return (
                f"No drive: the model is on {mount.device if is_ram_device else mount.fstype}, which is RAM. "
                "Its drive tier is a copy within memory. Move the file to measure a drive."
            )
    return None


def read_error(name: object, error: OSError) -> NtbenchError:
    return NtbenchError(
        f"Reading {name} failed: {error.strerror}.",
        "Check that the drive is attached and healthy (see dmesg), then run again.",
    )


class ModelFiles:
    """A model's shards, held open so that a rename or a replacement cannot swap the weights."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = tuple(paths)
        self.descriptors: list[int] = []
        try:
            for path in self.paths:
                self.descriptors.append(os.open(path, os.O_RDONLY))
        except OSError as error:
            self.close()
            raise InputError(f"Cannot open {path}: {error.strerror}.", "Check the path.") from error
        self._versions = [self._version(descriptor) for descriptor in self.descriptors]
        for descriptor in self.descriptors:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def reopen(self, shard: int, stack: ExitStack, flags: int = 0) -> int:
        """A descriptor of the same file with its own flags and read-ahead state. `stack` closes it."""
        return stack.enter_context(
            opened(Path(f"/proc/self/fd/{self.descriptors[shard]}"), os.O_RDONLY | flags)
        )

    def size_bytes(self, shard: int) -> int:
        return self._versions[shard][0]

    def read(self, extents: Sequence[Extent]) -> bytes:
        """Fetch small ranges through the page cache, and join them."""
        if len(extents) > 1:
            for extent in extents:  # lets the drive serve them in parallel
                descriptor = self.descriptors[extent.shard]
                os.posix_fadvise(descriptor, extent.offset, extent.size_bytes, os.POSIX_FADV_WILLNEED)
        return b"".join(map(self._read_one, extents))

    def check_unchanged(self) -> None:
        for path, descriptor, version in zip(self.paths, self.descriptors, self._versions, strict=True):
            try:
                if self._version(descriptor) != version:
                    raise changed_error(path)
            except OSError as error:
                raise read_error(path, error) from error

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _read_one(self, extent: Extent) -> bytes:
        try:
            content = os.pread(self.descriptors[extent.shard], extent.size_bytes, extent.offset)
        except OSError as error:
            raise read_error(self.paths[extent.shard], error) from error
        if len(content) < extent.size_bytes:
            raise changed_error(self.paths[extent.shard])
        return content

    @staticmethod
    def _version(descriptor: int) -> tuple[int, int]:
        status = os.fstat(descriptor)
        return status.st_size, status.st_mtime_ns
