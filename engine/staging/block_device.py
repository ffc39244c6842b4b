"""Raw reads and writes of a block device, or of an image file that stands in for one."""

import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.files import opened
from ntbench.common.staged_drive import PARTITION_START_BYTES
from ntbench.engine.backends.memory import HostBuffer

BLKRRPART = 0x125F
BLKSSZGET = 0x1268


class BlockReader(Protocol):
    """A drive that can be read, through the kernel's driver or through ours."""

    name: str  # what a user types: a device path, or a PCI address
    block_bytes: int
    size_bytes: int

    def read(self, offset: int, size_bytes: int) -> memoryview:
        """Read whole blocks from the drive itself, not from a cache. Any thread may call this."""


class BlockDevice:
    """The caller owns the descriptor. An image file has no block size, so it takes `image_block_bytes`."""

    def __init__(self, name: str, descriptor: int, image_block_bytes: int = 512) -> None:
        self.name = name
        self.descriptor = descriptor
        self.block_bytes = image_block_bytes
        with self._explaining("open"):
            self.size_bytes = os.lseek(descriptor, 0, os.SEEK_END)
            if stat.S_ISBLK(os.fstat(descriptor).st_mode):
                (self.block_bytes,) = struct.unpack("i", fcntl.ioctl(descriptor, BLKSSZGET, bytes(4)))

    def read(self, offset: int, size_bytes: int) -> memoryview:
        content = HostBuffer(size_bytes).bytes.data[:size_bytes]
        self.read_into(offset, content)
        return content

    def read_into(self, offset: int, pages: memoryview) -> None:
        with self._explaining(f"read byte {offset} of"):
            while pages:
                count = os.preadv(self.descriptor, [pages], offset)
                if not count:
                    raise OSError(0, "the drive ends there")
                pages, offset = pages[count:], offset + count

    def write(self, offset: int, content: bytes | bytearray) -> None:
        pages = HostBuffer(len(content)).bytes.data[: len(content)]
        pages[:] = content
        self.write_from(offset, pages)

    def write_from(self, offset: int, pages: memoryview) -> None:
        with self._explaining(f"write byte {offset} of"):
            while pages:
                count = os.pwrite(self.descriptor, pages, offset)
                pages, offset = pages[count:], offset + count

    def flush(self) -> None:
        with self._explaining("flush"):
            os.fsync(self.descriptor)

    def reread_partitions(self) -> None:
        # Where this fails, udev does the same once the descriptor is closed.
        with suppress(OSError):
            fcntl.ioctl(self.descriptor, BLKRRPART)

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NtbenchError(
                f"Cannot {action} {self.name}: {error.strerror}.",
                "The drive may be failing or gone: see `sudo dmesg`.",
            ) from error


class PartitionReader:
    """Reads the partition's device, which `setup` lets a plain user open, by offsets on the whole drive."""

    def __init__(self, device: BlockDevice) -> None:
        self.device = device
        self.name = device.name
        self.block_bytes = device.block_bytes
        self.size_bytes = PARTITION_START_BYTES + device.size_bytes

    def read(self, offset: int, size_bytes: int) -> memoryview:
        return self.device.read(offset - PARTITION_START_BYTES, size_bytes)


@contextmanager
def direct_io(name: str, descriptor: int) -> Iterator[BlockDevice]:
    """Set O_DIRECT, and clear it afterwards: the descriptor's owner may have unaligned writes to make."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISBLK(os.fstat(descriptor).st_mode):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
    try:
        yield BlockDevice(name, descriptor)
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


@contextmanager
def open_for_reading(path: Path) -> Iterator[BlockDevice]:
    with ExitStack() as stack:
        try:
            descriptor = stack.enter_context(opened(path, os.O_RDONLY))
        except OSError as error:
            raise UnavailableError(
                f"Cannot open {path}: {error.strerror}.",
                "Use sudo. After `sudo ntbench setup --apply`, `run` and `compare` need none.",
            ) from error
        yield stack.enter_context(direct_io(str(path), descriptor))
