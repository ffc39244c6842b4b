"""Tests that VFIO can use an IOMMU group. The device itself is not opened, since that would reset it."""

import fcntl
import os
import struct
from pathlib import Path

from ntbench.common.errors import NtbenchError
from ntbench.common.files import opened

MODULES = ("vfio_pci", "vfio_iommu_type1")
VFIO_SET_IOMMU, VFIO_GROUP_SET_CONTAINER = 0x3B66, 0x3B68
VFIO_TYPE1v2_IOMMU = 3


def group_node(root: Path, group: str) -> Path:
    return root / "dev/vfio" / group


def try_group(root: Path, group: str) -> None:
    try:
        with (
            opened(root / "dev/vfio/vfio", os.O_RDWR) as container,
            opened(group_node(root, group), os.O_RDWR) as node,
        ):
            fcntl.ioctl(node, VFIO_GROUP_SET_CONTAINER, struct.pack("i", container))
            fcntl.ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU)
    except OSError as error:
        raise NtbenchError(
            f"VFIO cannot use the IOMMU group {group}: {error.strerror}.",
            "`sudo dmesg | tail` gives the reason. Often interrupt remapping is off in the firmware.",
        ) from error
