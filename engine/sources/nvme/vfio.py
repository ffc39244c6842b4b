"""Linux's VFIO: containers, groups and devices, in the names of <linux/vfio.h>."""

import errno
import fcntl
import mmap
import os
import resource
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ntbench.common.bound_drives import PCI_DEVICES
from ntbench.common.errors import UnavailableError
from ntbench.common.sizes import format_size, round_up
from ntbench.engine.backends.memory import HUGE_PAGE_BYTES, HostBuffer


def _io(number: int) -> int:
    return ord(";") << 8 | 100 + number


VFIO_SET_IOMMU = _io(2)
VFIO_GROUP_GET_STATUS = _io(3)
VFIO_GROUP_SET_CONTAINER = _io(4)
VFIO_GROUP_GET_DEVICE_FD = _io(6)
VFIO_DEVICE_GET_REGION_INFO = _io(8)
VFIO_DEVICE_SET_IRQS = _io(10)
VFIO_IOMMU_GET_INFO = _io(12)
VFIO_IOMMU_MAP_DMA = _io(13)

VFIO_TYPE1v2_IOMMU = 3
VFIO_GROUP_FLAGS_VIABLE = 1 << 0
VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE = 1
VFIO_DMA_MAP_FLAG_READ = 1 << 0
VFIO_DMA_MAP_FLAG_WRITE = 1 << 1
VFIO_IRQ_SET_DATA_EVENTFD = 1 << 2
VFIO_IRQ_SET_ACTION_TRIGGER = 1 << 5
VFIO_PCI_BAR0_REGION_INDEX = 0
VFIO_PCI_CONFIG_REGION_INDEX = 7
VFIO_PCI_REQ_IRQ_INDEX = 4

_GROUP_STATUS = struct.Struct("II")  # argsz, flags
_REGION_INFO = struct.Struct("IIIIQQ")  # argsz, flags, index, cap_offset, size, offset
_IRQ_SET = struct.Struct("IIIIIi")  # argsz, flags, index, start, count, one eventfd
_IOMMU_INFO = struct.Struct("IIQI")  # argsz, flags, iova_pgsizes, cap_offset
_CAP_HEADER = struct.Struct("HHI")  # id, version, next
_IOVA_RANGE_COUNT = struct.Struct("I4x")
_IOVA_RANGE = struct.Struct("QQ")  # start, and the last address
_DMA_MAP = struct.Struct("IIQQQ")  # argsz, flags, vaddr, iova, size

_IOMMU_INFO_BYTES = 4096
_FIRST_IOVA = HUGE_PAGE_BYTES  # so that a null pointer in a command faults


@contextmanager
def _explaining(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise UnavailableError(
                f"{subject} is in use by another process.", "Wait for that run to end."
            ) from error
        fix = "Run `ntbench doctor`."
        if error.errno == errno.EACCES:
            fix = "Use sudo, or run `sudo ntbench setup --apply` and bind the drive again."
        raise UnavailableError(f"VFIO cannot open {subject}: {error.strerror}.", fix) from error


class VfioDevice:
    """A PCI function. The kernel resets it when it is opened, and again when it is closed."""

    def __init__(self, address: str, group: int, stack: ExitStack) -> None:
        self.address = address
        self._descriptor = fcntl.ioctl(group, VFIO_GROUP_GET_DEVICE_FD, bytearray(address.encode() + b"\0"))
        stack.callback(os.close, self._descriptor)
        _, self._config_offset = self._region(VFIO_PCI_CONFIG_REGION_INDEX)
        size_bytes, offset = self._region(VFIO_PCI_BAR0_REGION_INDEX)
        mapping = stack.enter_context(mmap.mmap(self._descriptor, size_bytes, offset=offset))
        # A forked child's mapping would keep the device open after us.
        mapping.madvise(mmap.MADV_DONTFORK)
        # An item of this view is one 32-bit access. Slices and `struct` may access a register twice.
        self.bar0 = stack.enter_context(memoryview(mapping).cast("I"))
        self._request = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        stack.callback(os.close, self._request)
        flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER
        irq_set = _IRQ_SET.pack(_IRQ_SET.size, flags, VFIO_PCI_REQ_IRQ_INDEX, 0, 1, self._request)
        fcntl.ioctl(self._descriptor, VFIO_DEVICE_SET_IRQS, irq_set)

    def _region(self, index: int) -> tuple[int, int]:
        info = _REGION_INFO.pack(_REGION_INFO.size, 0, index, 0, 0, 0)
        answer = fcntl.ioctl(self._descriptor, VFIO_DEVICE_GET_REGION_INFO, info)
        *_, size_bytes, offset = _REGION_INFO.unpack(answer)
        return size_bytes, offset

    def read_config(self, offset: int, size_bytes: int) -> bytes:
        return os.pread(self._descriptor, size_bytes, self._config_offset + offset)

    def write_config(self, offset: int, content: bytes) -> None:
        os.pwrite(self._descriptor, content, self._config_offset + offset)

    def release_requested(self) -> bool:
        """Whether the kernel waits for us to close the device, so that it can remove or unbind it."""
        with suppress(BlockingIOError):
            return bool(os.eventfd_read(self._request))
        return False


class Container:
    """One I/O address space. Its devices reach the buffers that are mapped into it, and nothing else.

    It keeps those buffers alive until the last device is closed, which is when the mappings end.
    """

    def __init__(self) -> None:
        with _explaining("/dev/vfio/vfio"):
            self._descriptor = os.open("/dev/vfio/vfio", os.O_RDWR)
        self._buffers: list[HostBuffer] = []
        self._groups: dict[str, tuple[int, ExitStack]] = {}
        self._next_iova = _FIRST_IOVA

    def close(self) -> None:
        for address in list(self._groups):
            self.detach(address)
        os.close(self._descriptor)
        self._buffers.clear()

    def attach(self, address: str) -> None:
        """Attach a device's group. Call it before any `map`: each group narrows the valid IOVA ranges."""
        with _explaining(f"the drive {address}"), ExitStack() as stack:
            number = (Path("/") / PCI_DEVICES / address / "iommu_group").readlink().name
            group = os.open(f"/dev/vfio/{number}", os.O_RDWR)
            stack.callback(os.close, group)
            status = fcntl.ioctl(group, VFIO_GROUP_GET_STATUS, _GROUP_STATUS.pack(_GROUP_STATUS.size, 0))
            if not _GROUP_STATUS.unpack(status)[1] & VFIO_GROUP_FLAGS_VIABLE:
                raise OSError(0, "another driver has a device in its IOMMU group")
            fcntl.ioctl(group, VFIO_GROUP_SET_CONTAINER, struct.pack("i", self._descriptor))
            if not self._groups:
                fcntl.ioctl(self._descriptor, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU)
            self._groups[address] = group, stack.pop_all()

    def detach(self, address: str) -> None:
        """Close a device and its group."""
        self._groups.pop(address)[1].close()

    def open_device(self, address: str) -> VfioDevice:
        with _explaining(f"the drive {address}"):
            return VfioDevice(address, *self._groups[address])

    def map(self, buffer: HostBuffer, *, writable: bool = True) -> int:
        """Pin the buffer, and return the address at which the devices see it."""
        flags = VFIO_DMA_MAP_FLAG_READ | (VFIO_DMA_MAP_FLAG_WRITE if writable else 0)
        self._buffers.append(buffer)
        try:
            iova = self._allocate(buffer.size_bytes)
            request = _DMA_MAP.pack(_DMA_MAP.size, flags, buffer.address, iova, buffer.size_bytes)
            fcntl.ioctl(self._descriptor, VFIO_IOMMU_MAP_DMA, request)
        except OSError as error:
            failure = self._mapping_error(error)
            self._buffers.pop()
            raise failure from error
        return iova

    def _mapping_error(self, error: OSError) -> UnavailableError:
        size = format_size(sum(buffer.size_bytes for buffer in self._buffers))
        limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if error.errno == errno.ENOMEM and limit_bytes != resource.RLIM_INFINITY:
            return UnavailableError(
                f"Cannot pin {size} for the drive's DMA: the memlock limit is {format_size(limit_bytes)}.",
                "Run `sudo ntbench setup --apply` and log in again, or use sudo.",
            )
        return UnavailableError(
            f"Cannot map {size} for the drive's DMA: {error.strerror}.", "Give a smaller --ram."
        )

    def _allocate(self, size_bytes: int) -> int:
        for start, last in self._iova_ranges():
            # Aligned like the buffer, so that the IOMMU can use huge pages too.
            iova = round_up(max(start, self._next_iova), HUGE_PAGE_BYTES)
            if iova + size_bytes - 1 <= last:
                self._next_iova = iova + size_bytes
                return iova
        raise OSError(errno.ENOSPC, "the IOMMU reports no free range of that size")

    def _iova_ranges(self) -> list[tuple[int, int]]:
        info = bytearray(_IOMMU_INFO.pack(_IOMMU_INFO_BYTES, 0, 0, 0).ljust(_IOMMU_INFO_BYTES, b"\0"))
        fcntl.ioctl(self._descriptor, VFIO_IOMMU_GET_INFO, info)
        offset = _IOMMU_INFO.unpack_from(info)[-1]
        while offset:
            capability, _, following = _CAP_HEADER.unpack_from(info, offset)
            if capability == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE:
                (count,) = _IOVA_RANGE_COUNT.unpack_from(info, offset + _CAP_HEADER.size)
                first = offset + _CAP_HEADER.size + _IOVA_RANGE_COUNT.size
                return list(_IOVA_RANGE.iter_unpack(info[first : first + count * _IOVA_RANGE.size]))
            offset = following
        return []
