"""An NVMe controller behind an IOMMU, in place of VFIO. It is stricter than QEMU's, and can misbehave.

It is written from the specification's own numbers and shares none with the driver. A breach of the
specification is recorded in `faults`, since the driver's thread would hide an exception.
"""

import os
import random
import struct
import threading
import time
from dataclasses import dataclass, field

from ntbench.common.errors import UnavailableError

PAGE = 4096
DO_NOT_RETRY = 0x4000


class Iommu:
    """Stands in for `vfio.Container`."""

    memlock_bytes = 2**40

    def __init__(self, drives):
        self._drives = drives
        self._mappings = []
        self._next_iova = 2**32 - 3 * PAGE  # so that addresses need both of their halves

    def attach(self, address):
        drive = self._drives[address]
        if drive.iommu:
            raise UnavailableError(f"The drive {address} is in use by another process.")
        drive.iommu = self

    def detach(self, address):
        drive = self._drives[address]
        drive.expect(not drive.bus_master or drive.removed, "released while it could still do DMA")
        drive.reset()
        drive.iommu = None

    def open_device(self, address):
        self._drives[address].opened += 1
        return self._drives[address]

    def close(self):
        for address, drive in self._drives.items():
            if drive.iommu is self:
                self.detach(address)
        self._mappings.clear()

    def map(self, buffer, *, writable=True):
        if buffer.size_bytes + sum(len(memory) for _, memory in self._mappings) > self.memlock_bytes:
            raise UnavailableError("Cannot pin that much.", "Raise the memlock limit.")
        iova, self._next_iova = self._next_iova, self._next_iova + buffer.size_bytes + PAGE
        self._mappings.append((iova, buffer.bytes.data if writable else buffer.bytes.data.toreadonly()))
        return iova

    def view(self, iova, size_bytes):
        for start, memory in self._mappings:
            if start <= iova <= start + len(memory) - size_bytes:
                return memory[iova - start :][:size_bytes]
        raise AssertionError(f"DMA to the unmapped address {iova:#x}")


@dataclass
class Queue:
    iova: int
    entries: int
    head: int = 0
    tail: int = 0
    phase: int = 1


@dataclass(eq=False)
class SimulatedDrive:
    """Stands in for `vfio.Device`, and for its BAR0."""

    address: str
    image: object
    mdts: int = 5
    mqes: int = 63
    dstrd: int = 0
    to: int = 0
    mpsmin: int = 0
    version: int = 0x10400
    metadata_bytes: int = 0
    lba_format: int = 1
    nsid: int = 1
    crwmt: int = 0  # in CRTO, from version 2.0 on
    ready_after_s: float = 0
    hmpre: int = 0
    hmmin: int = 0
    refuses_host_memory: bool = False
    kelvin: int = 315
    # What may happen to it while it runs
    bad_bytes: range = range(0)
    bad_status: int = DO_NOT_RETRY | 0x281
    failing_reads: int = 0  # so many of the next ones fail, and may be retried
    failing_admin_commands: int = 0
    lost_reads: int = 0  # so many of the next ones never complete
    ignored_opcodes: tuple = ()  # admin commands that never complete
    stalled: bool = False  # no read completes
    fatal: bool = False
    reset_cures: bool = False  # of being stalled or fatal
    removed: bool = False
    wanted_back: bool = False
    # What it saw
    faults: list = field(default_factory=list)
    opcodes: set = field(default_factory=set)
    read_sizes: list = field(default_factory=list)
    doorbell_writes: int = 0
    events: list = field(default_factory=list)  # what happened to its state and its Host Memory Buffer
    log_reads: int = 0
    clean_shutdowns: int = 0
    opened: int = 0
    iommu: Iommu | None = None

    def __post_init__(self):
        self.bar0 = self
        self._lock = threading.RLock()
        self._random = random.Random(0)
        self.reset()

    def reset(self):
        self._command = 0
        self._registers = dict.fromkeys((0x0C, 0x14, 0x1C, 0x24, 0x28, 0x2C, 0x30, 0x34), 0)
        self._forget()

    def _forget(self):
        self._sqs, self._cqs, self._reads, self._lost = {}, {}, [], []
        self._host_memory, self._ready_s = [], 0
        self._registers[0x1C] = 0

    def fall_to_d3(self, wakes):
        """It loses all its state. If it wakes, the kernel has restored its configuration space."""
        with self._lock:
            self._forget()
            self._registers[0x14], self.removed = 0, not wakes

    @property
    def host_memory_bytes(self):
        return sum(size_bytes for _, size_bytes in self._host_memory)

    def expect(self, condition, fault):
        if not condition:
            self.faults.append(fault)

    @property
    def bus_master(self):
        return bool(self._command & 4)

    def release_requested(self):
        return self.wanted_back

    def read_config(self, offset, size_bytes):
        if self.removed:
            raise OSError(5, "Input/output error")
        self.expect((offset, size_bytes) == (4, 2), "another configuration register was read")
        return self._command.to_bytes(2, "little")

    def write_config(self, offset, content):
        self.expect((offset, len(content)) == (4, 2), "another configuration register was written")
        self._command = int.from_bytes(content, "little")
        self.expect(self.bus_master or not self._host_memory, "cut off from its Host Memory Buffer")

    def __getitem__(self, index):
        if self.removed:
            return 0xFFFFFFFF
        fixed = {0: self.mqes | self.to << 24, 4: self.dstrd | 1 << 5 | self.mpsmin << 16, 8: self.version}
        if self.crwmt:
            fixed |= {4: fixed[4] | 1 << 27, 0x68: 1 << 16 | self.crwmt}
        csts = self._registers[0x1C] * (time.monotonic() >= self._ready_s) | self.fatal << 1
        return {**self._registers, **fixed, 0x1C: csts}[index * 4]

    def __setitem__(self, index, value):
        with self._lock:
            try:
                assert 0 <= value < 2**32
                if self.removed:
                    return
                if index * 4 >= 0x1000:
                    self._ring(index * 4 - 0x1000, value)
                elif index * 4 == 0x14:
                    self._configure(value)
                else:
                    assert index * 4 in self._registers, "a write to a read-only register"
                    assert index * 4 == 0x0C or not self._registers[0x14] & 1, "set up while enabled"
                    self._registers[index * 4] = value
            except Exception as error:
                self.faults.append(repr(error))

    def resume(self):
        with self._lock:
            self.stalled = False
            self._serve_reads()

    def _configure(self, cc):
        registers = self._registers
        if cc & 1 and not registers[0x14] & 1:
            assert cc == 0x460001, "wrong entry sizes, page size or command set"
            aqa = registers[0x24]
            self._sqs[0] = Queue(registers[0x28] | registers[0x2C] << 32, (aqa & 0xFFF) + 1)
            self._cqs[0] = Queue(registers[0x30] | registers[0x34] << 32, (aqa >> 16) + 1)
            registers[0x1C], self._ready_s = 1, time.monotonic() + self.ready_after_s
        if registers[0x14] & 1 and not cc & 1:
            answers = not (self.fatal or 9 in self.ignored_opcodes)
            self.expect(not (self._host_memory and answers), "reset while it had a Host Memory Buffer")
            self.events.append("reset")
            self._forget()
            if self.reset_cures:
                self.stalled = self.fatal = False
        if cc >> 14 & 3 == 1:
            assert set(self._sqs) == set(self._cqs) == {0}, "shut down with I/O queues"
            assert not self._host_memory, "shut down with a Host Memory Buffer"
            self.events.append("shutdown")
            registers[0x1C] |= 2 << 2
            self.clean_shutdowns += 1
        registers[0x14] = cc

    def _ring(self, offset, value):
        number, misplaced = divmod(offset, 4 << self.dstrd)
        assert not misplaced, "a doorbell between the strides"
        assert self.bus_master, "a doorbell without bus mastering"
        if not self._sqs:  # it lost its state, which the driver has yet to see
            return
        assert time.monotonic() >= self._ready_s, "a doorbell before it was ready"
        qid, is_completion = divmod(number, 2)
        queue = (self._cqs if is_completion else self._sqs)[qid]
        assert value < queue.entries
        if is_completion:
            queue.head = value
            return
        self.doorbell_writes += qid
        while queue.head != value:
            dwords = struct.unpack("<16I", self.iommu.view(queue.iova + queue.head * 64, 64))
            queue.head = (queue.head + 1) % queue.entries
            self.opcodes.add(("io" if qid else "admin", dwords[0] & 0xFFFF))
            if qid:
                assert all(dwords[0] != other[0] for other in self._reads + self._lost), (
                    "an identifier in use"
                )
                (self._lost if self._spend("lost_reads") else self._reads).append(dwords)
            elif self._spend("failing_admin_commands"):
                self._complete(0, dwords, 0x006)
            elif not self.fatal and dwords[0] & 0xFF not in self.ignored_opcodes:
                self._complete(0, dwords, self._admin(dwords))
        self._serve_reads()

    def _spend(self, counter):
        if left := getattr(self, counter):
            setattr(self, counter, left - 1)
        return left

    def _complete(self, qid, dwords, status):
        queue = self._cqs[qid]
        assert (queue.tail + 1) % queue.entries != queue.head, "the completion queue is full"
        dword3 = dwords[0] >> 16 | queue.phase << 16 | status << 17
        self.iommu.view(queue.iova + queue.tail * 16, 16)[:] = struct.pack("<8xHHI", 0, qid, dword3)
        queue.tail = (queue.tail + 1) % queue.entries
        queue.phase ^= not queue.tail

    def _admin(self, dwords):
        opcode, prp1, qid, entries = (
            dwords[0] & 0xFF,
            dwords[6] | dwords[7] << 32,
            *divmod(dwords[10], 2**16)[::-1],
        )
        if opcode == 6:
            self.iommu.view(prp1, PAGE)[:] = self._identify(dwords[10], dwords[1])
        elif opcode in (1, 5):
            assert 1 <= entries <= self.mqes and prp1 % PAGE == 0
            assert dwords[11] == (1 if opcode == 5 else qid << 16 | 1) and (opcode == 5 or qid in self._cqs)
            (self._cqs if opcode == 5 else self._sqs)[qid] = Queue(prp1, entries + 1)
        elif opcode == 0:
            del self._sqs[qid]
            self._reads.clear()
        elif opcode == 4:
            assert qid not in self._sqs
            del self._cqs[qid]
        elif opcode == 2:
            assert (dwords[1], *dwords[10:]) == (0xFFFFFFFF, 0x7F0002, 0, 0, 0, 0, 0)
            self.iommu.view(prp1, 512)[:] = struct.pack("<BH509x", 0xFF, self.kelvin)
            self.log_reads += 1
        elif (opcode, dwords[10]) == (9, 0x0D):
            return self._set_host_memory(*dwords[11:])
        else:
            assert (opcode, dwords[10], dwords[11]) == (9, 7, 0) and set(self._sqs) == {0}
        return 0

    def _set_host_memory(self, flags, pages, lower, upper, count):
        assert self.hmpre and flags in (0, 1), "it asked for none, or is told that it gets the same one back"
        if flags and self.refuses_host_memory:
            return DO_NOT_RETRY | 0x002
        assert not (flags and self._host_memory), "a second Host Memory Buffer"
        entries = (
            struct.iter_unpack("<QI4x", self.iommu.view(upper << 32 | lower, 16 * count)) if flags else ()
        )
        self._host_memory = [(iova, size * PAGE) for iova, size in entries]
        assert lower % 16 == 0 and not any(iova % PAGE for iova, _ in self._host_memory)
        assert self.host_memory_bytes == pages * PAGE >= flags * self.hmmin * PAGE
        self.events.append("lent" if flags else "released")
        return 0

    def _identify(self, cns, nsid):
        page = bytearray(PAGE)
        if cns == 1:
            page[4:64] = b"SERIAL".ljust(20) + b"Simulated \x1b drive".ljust(40)
            page[77], page[516] = self.mdts, 8
            page[266:268] = (355).to_bytes(2, "little")
            page[272:280] = struct.pack("<II", self.hmpre, self.hmmin)
        elif cns == 2:
            assert self.version >= 0x10100, "no list of namespaces before version 1.1"
            page[0] = self.nsid
        elif nsid == self.nsid:
            struct.pack_into("<Q", page, 0, self.image.size_bytes // self.image.block_bytes)
            page[25], page[26] = self.lba_format, self.lba_format & 15 | self.lba_format >> 4 << 5
            lbads = self.image.block_bytes.bit_length() - 1
            struct.pack_into("<HB", page, 128 + 4 * self.lba_format, self.metadata_bytes, lbads)
        return page

    def _serve_reads(self):
        self._random.shuffle(self._reads)
        while self._reads and not (self.stalled or self.fatal):
            dwords = self._reads.pop()
            self._complete(1, dwords, self._read(dwords))

    def _read(self, dwords):
        assert dwords[1] == self.nsid and dwords[12] < 2**16
        offset = (dwords[10] | dwords[11] << 32) * self.image.block_bytes
        size_bytes = (dwords[12] + 1) * self.image.block_bytes
        assert not self.mdts or size_bytes <= PAGE << self.mdts, "longer than MDTS"
        self.read_sizes.append(size_bytes)
        if max(offset, self.bad_bytes.start) < min(offset + size_bytes, self.bad_bytes.stop):
            return self.bad_status
        for iova, lent_bytes in self._host_memory:
            for end in iova, iova + lent_bytes - 3:
                self.iommu.view(end, 3)[:] = b"map"
        fails = self._spend("failing_reads")
        content = (
            self._random.randbytes(size_bytes)
            if fails
            else os.pread(self.image.descriptor, size_bytes, offset)
        )
        assert len(content) == size_bytes, "past the end of the namespace"
        for number, page in enumerate(self._pages(dwords, -(-size_bytes // PAGE))):
            assert page % PAGE == 0
            part = content[number * PAGE : (number + 1) * PAGE]
            self.iommu.view(page, len(part))[:] = part
        return 0x004 if fails else 0

    def _pages(self, dwords, count):
        prp1, prp2 = dwords[6] | dwords[7] << 32, dwords[8] | dwords[9] << 32
        if count <= 2:
            return [prp1, prp2][:count]
        assert prp2 % 8 == 0 and prp2 % PAGE + 8 * (count - 1) <= PAGE, "a PRP list runs off its page"
        return [prp1, *self.iommu.view(prp2, 8 * (count - 1)).cast("Q")]
