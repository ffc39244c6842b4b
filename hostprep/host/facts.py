"""The records that the probes return. Snapshots store them, so their field names are a file format."""

from dataclasses import dataclass
from typing import Literal

from ntbench.common.staged_drive import PARTITION_TYPE

PartitionKind = Literal["efi", "staged", "other"]
PARTITION_KINDS: dict[str, PartitionKind] = {  # by GPT or MBR type
    "c12a7328-f81f-11d2-ba4b-00a0c93ec93b": "efi",
    "0xef": "efi",
    str(PARTITION_TYPE): "staged",
}


class UnknownError(Exception):
    """The host cannot answer. A check then reports "unknown", and a guard refuses."""


@dataclass(frozen=True)
class Process:
    """This process's privileges, and how much of the host it sees."""

    is_root: bool
    container: str  # why it may see only a part of the host; empty if it sees all
    memlock_bytes: int | None  # None: no limit
    has_vfio_groups: tuple[str, ...]  # the groups that it may open


@dataclass(frozen=True)
class Opener:
    """A process that holds a device node open."""

    pid: int
    program: str
    device: str  # "block/259:0" or "char/245:0", as under /sys/dev

    def __str__(self) -> str:
        return f"{self.program} (process {self.pid})"


@dataclass(frozen=True)
class Signature:
    kind: str  # libblkid's name: "ext4", "crypto_LUKS", "gpt"...
    uuid: str = ""
    label: str = ""


@dataclass(frozen=True)
class PartitionContents:
    number: int
    kind: PartitionKind
    uuid: str = ""
    label: str = ""
    signatures: tuple[Signature, ...] = ()
    foreign_start: bool = False  # it begins with neither our magic nor blank bytes


@dataclass(frozen=True)
class Contents:
    """What a namespace holds."""

    signatures: tuple[Signature, ...] = ()
    partitions: tuple[PartitionContents, ...] = ()
    data_at_bytes: int | None = None  # the first sample that is not blank

    @property
    def is_staged(self) -> bool:
        return (
            {signature.kind for signature in self.signatures} == {"gpt", "PMBR"}
            and len(self.partitions) == 1
            and self.partitions[0].kind == "staged"
            and not self.partitions[0].signatures
            and not self.partitions[0].foreign_start
        )

    @property
    def is_foreign(self) -> bool:
        return not self.is_staged and self != Contents()


@dataclass(frozen=True)
class NvmlGpu:
    name: str
    address: str | None
    vram_bytes: int | None
    bar1_bytes: int | None
    compute_capability: int | None  # 86 for 8.6
    link_generation: int | None  # the best that the card and its slot allow
    link_width: int | None
    max_link_width: int | None


@dataclass(frozen=True)
class Nvidia:
    driver: str | None = None  # None: not installed, or it does not answer
    cuda: int | None = None  # the newest CUDA that the driver runs: 12040 for 12.4
    cards: tuple[NvmlGpu, ...] = ()
    problem: str = ""  # why an installed driver does not answer


@dataclass(frozen=True)
class Software:
    python: str
    glibc: str
    packages: dict[str, str]  # CuPy's, and their versions
    nvrtc: tuple[int, ...]  # the major versions that were found
    gcc: tuple[int, ...]


@dataclass(frozen=True)
class DirectRead:
    """The result of a trial O_DIRECT read in the models' folder."""

    file_system: str
    error: str = ""
    reached_drive: bool | None = None  # None: the kernel does not count this process's reads
