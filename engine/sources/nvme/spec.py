"""Registers, commands and data structures, in the names of the NVM Express Base Specification.

The opcodes here are all that the driver can issue. None of them changes what a drive holds.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Self


class Register(IntEnum):
    """Indices into BAR0, seen as 32-bit words."""

    CAP = 0x00 // 4
    VS = 0x08 // 4
    INTMS = 0x0C // 4
    CC = 0x14 // 4
    CSTS = 0x1C // 4
    AQA = 0x24 // 4
    ASQ = 0x28 // 4
    ACQ = 0x30 // 4
    CRTO = 0x68 // 4
    SQ0TDBL = 0x1000 // 4


CC_EN = 1 << 0
CC_SHN_NORMAL = 1 << 14
CC_IOSQES = 6 << 16  # 2^6 bytes
CC_IOCQES = 4 << 20
CSTS_RDY = 1 << 0
CSTS_CFS = 1 << 1
CSTS_SHST = 3 << 2
CSTS_SHST_COMPLETE = 2 << 2
CRTO_CRWMT = 0xFFFF
VS_1_1 = 0x00010100
ALL_ONES = 0xFFFFFFFF  # what any register of an absent device reads as


class AdminOpcode(IntEnum):
    DELETE_IO_SUBMISSION_QUEUE = 0x00
    CREATE_IO_SUBMISSION_QUEUE = 0x01
    GET_LOG_PAGE = 0x02
    DELETE_IO_COMPLETION_QUEUE = 0x04
    CREATE_IO_COMPLETION_QUEUE = 0x05
    IDENTIFY = 0x06
    SET_FEATURES = 0x09


OPCODE_READ = 0x02

CNS_NAMESPACE = 0x00
CNS_CONTROLLER = 0x01
CNS_ACTIVE_NAMESPACES = 0x02
FID_NUMBER_OF_QUEUES = 0x07
FID_HOST_MEMORY_BUFFER = 0x0D
HMB_EHM = 1 << 0  # enable host memory
LID_SMART = 0x02
QUEUE_PC = 1 << 0  # physically contiguous; IEN, the next bit, stays clear because we poll

READ_ENTRY = struct.Struct("<BxHI16xQQQI12x")  # OPC, CID, NSID, PRP1, PRP2, SLBA, NLB
ADMIN_ENTRY = struct.Struct("<BxHI16xQ8x6I")  # OPC, CID, NSID, PRP1, CDW10 to CDW15
HOST_MEMORY_DESCRIPTOR = struct.Struct("<QI4x")  # BADD, and BSIZE in pages
SMART_LOG = struct.Struct("<xH509x")  # the composite temperature, in kelvins
COMPLETION_ENTRY_BYTES = 16
# Dword 3 of a completion entry
CQE_CID = 0xFFFF
CQE_PHASE = 1 << 16
CQE_STATUS_SHIFT = 17
STATUS_DNR = 1 << 14  # Do Not Retry
STATUS_ABORTED = 0x007

# By status code type and status code
_STATUS_NAMES = {
    0x001: "Invalid Command Opcode",
    0x002: "Invalid Field in Command",
    0x004: "Data Transfer Error",
    0x006: "Internal Error",
    0x00B: "Invalid Namespace or Format",
    0x080: "LBA Out of Range",
    0x082: "Namespace Not Ready",
    0x281: "Unrecovered Read Error",
    0x286: "Access Denied",
    0x287: "Deallocated or Unwritten Logical Block",
}


def status_text(status: int) -> str:
    code = status & 0x7FF
    return f"{_STATUS_NAMES.get(code, 'an error')} (NVMe status {code:#x})"


@dataclass(frozen=True)
class Capabilities:
    mqes: int  # the maximum entries in an I/O queue, minus one
    to: int  # the longest wait for CSTS.RDY, in units of 500 ms
    dstrd: int  # doorbells lie 2^dstrd words apart
    css_nvm: bool
    mpsmin: int  # the smallest memory page is 2^(12 + mpsmin) bytes
    crwms: bool  # CRTO gives the longest wait too, in the same units

    @classmethod
    def parse(cls, cap: int) -> Self:
        css_nvm, crwms = bool(cap >> 37 & 1), bool(cap >> 59 & 1)
        return cls(cap & 0xFFFF, cap >> 24 & 0xFF, cap >> 32 & 0xF, css_nvm, cap >> 48 & 0xF, crwms)


@dataclass(frozen=True)
class IdentifyController:
    mn: str
    mdts: int  # a transfer is at most 2^mdts of the smallest pages; 0 sets no limit
    rtd3e: int  # the microseconds that a shutdown may take
    wctemp: int  # the warning temperature, in kelvins; 0 if there is none
    hmpre: int  # the preferred size of a Host Memory Buffer, in units of 4 KiB; 0 asks for none
    hmmin: int
    nn: int

    @classmethod
    def parse(cls, page: bytes) -> Self:
        mn, *numbers = struct.unpack_from("<24x40s13xB10xI174xH4xII236xI", page)
        return cls(bytes(byte for byte in mn if 32 <= byte < 127).decode().strip(), *numbers)


@dataclass(frozen=True)
class IdentifyNamespace:
    nsze: int  # in blocks; 0 for an inactive namespace
    ms: int  # metadata bytes with each block
    lbads: int  # a block is 2^lbads bytes

    @classmethod
    def parse(cls, page: bytes) -> Self:
        nsze, nlbaf, flbas = struct.unpack_from("<Q17xBB", page)
        # Bits 6:5 extend the index where there are more than 16 formats.
        index = flbas & 0xF | ((flbas >> 5 & 3) << 4 if nlbaf >= 16 else 0)
        ms, lbads = struct.unpack_from("<HB", page, 128 + 4 * index)
        return cls(nsze, ms, lbads)
