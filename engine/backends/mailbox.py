"""How a GPU asks for experts in the middle of a CUDA graph, so that one graph serves hits and misses alike.

Each layer has a mailbox in pinned RAM, zeroed before the pass. A word counts as written once it is not zero.

1. The router's kernel writes the chosen experts to `asked`.
2. The host looks them up, and writes `answers`: for each expert its slices' VRAM addresses, a RAM slot to
   copy them from, and a RAM slot that takes what was there before. Bit 0 of each is set, so that an address
   of 0, which means none, also counts as written. The next kernel waits for them, and makes the copies.
3. If the drive must be read, that first round leaves out those experts' copies, and sets bit 1 of each word
   too. The GPU makes the other copies during the reads, and a second round follows them.
4. An expert with no VRAM address is the CPU's. The GPU then writes the operand and `operand_ready`, and the
   host writes the result and `result_ready`.

Either side may call the pass off. It then ends at once, and its logits are thrown away. The GPU does so when
it has waited for a second, so it can never hang.
"""

from typing import NamedTuple

import numpy as np

from ntbench.common.sizes import round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer

MAX_USED = 32
MAILBOX = np.dtype(
    [
        ("asked", [("expert_plus_1", np.uint32), ("weight", np.float32)], MAX_USED),
        ("answers", [("slices", np.uint64, 3), ("source", np.uint64), ("spill", np.uint64)], (2, MAX_USED)),
        ("operand_ready", np.uint64, 16),  # a cache line of the GPU each
        ("result_ready", np.uint64, 16),
    ]
)


class Mailbox(NamedTuple):
    """Addresses, as in cuda/kernels/mailbox.cuh."""

    address: int
    called_off: int
    operand: int  # 0 if the CPU takes no experts
    result: int
    slot_bytes: int


class Mailboxes:
    def __init__(self, layers: int, hidden: int) -> None:
        self._cleared_bytes = PAGE_BYTES + layers * MAILBOX.itemsize
        vectors = round_up(self._cleared_bytes, PAGE_BYTES)
        vector_bytes = round_up(4 * hidden, PAGE_BYTES)
        self.memory = HostBuffer(vectors + 2 * vector_bytes)
        self.operand = self.memory.address + vectors
        self.result = self.operand + vector_bytes
        self._results_ready = self.memory.bytes[PAGE_BYTES : self._cleared_bytes].view(MAILBOX)[
            "result_ready"
        ][:, 0]

    def mailbox(self, layer: int, slot_bytes: int, cpu_helps: bool) -> Mailbox:
        address = self.memory.address + PAGE_BYTES + layer * MAILBOX.itemsize
        return Mailbox(
            address, self.memory.address, self.operand if cpu_helps else 0, self.result, slot_bytes
        )

    def clear(self) -> None:
        self.memory.bytes[: self._cleared_bytes] = 0

    def post_result(self, layer: int) -> None:
        self._results_ready[layer] = 1

    def call_off(self) -> None:
        self.memory.bytes[0] = 1

    @property
    def called_off(self) -> bool:
        return bool(self.memory.bytes[0])
