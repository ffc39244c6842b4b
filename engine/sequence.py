"""A text that is being read or generated: its tokens, its KV cache and its recurrent states."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.engine.backends.base import Batch, Floats
from ntbench.engine.backends.recurrent import DELTA_CHUNK, NO_STATE, STATE_SLOTS
from ntbench.engine.models import Sublayer
from ntbench.engine.models.transformer import Observer, Transformer

# A conversation's next prompt often lacks the last few tokens of this one, such as an opened thought.
_UNSETTLED_TOKENS = 8


class StateSlots:
    """Which slot holds the recurrent states after how many tokens."""

    def __init__(self) -> None:
        self._held: dict[int, int] = {}
        self._checkpoints: list[int] = []  # the lengths to keep; the first was wanted longest ago

    def latest(self, most: int) -> int:
        """The greatest length up to `most` from which the text can go on."""
        return max((length for length in self._held if length <= most), default=0)

    def keep(self, length: int) -> None:
        self._checkpoints = [*(other for other in self._checkpoints if other != length), length]

    def truncate(self, length: int) -> None:
        self._held = {other: slot for other, slot in self._held.items() if other <= length}
        self._checkpoints = [other for other in self._checkpoints if other <= length]

    def for_pass(self, text_length: int, start: int) -> tuple[int, int]:
        """The slots to read and to write. The text's own state stays, whatever becomes of the pass."""
        if start and start not in self._held:
            raise ValueError(f"there is no recurrent state after {start} tokens")
        needed = {text_length, start} & self._held.keys()
        spare = [length for length in self._checkpoints if length < text_length and length in self._held]
        kept = spare[max(0, len(spare) + len(needed) + 1 - STATE_SLOTS) :]
        self._held = {length: self._held[length] for length in (*kept, *needed)}
        self._checkpoints = [
            length for length in self._checkpoints if length in kept or length >= text_length
        ]
        return self._held.get(start, NO_STATE), min(set(range(STATE_SLOTS)) - set(self._held.values()))

    def record(self, length: int, slot: int) -> None:
        self._held[length] = slot


class TokenSequence:
    """The cache's first rows belong to `tokens`. The rows after them are scratch space for `forward`.

    A token is added only once its pass has ended, so a pass that is interrupted spoils nothing.
    """

    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer
        self._workload = workload = transformer.workload
        self.context = workload.context
        self.batch = workload.batch
        self.chunk = workload.most_tokens  # of a prompt
        self.tokens: list[int] = []
        self._cache = transformer.new_cache()
        self._states = StateSlots() if workload.states else None
        if self._states and self.chunk > DELTA_CHUNK:
            self.chunk -= self.chunk % DELTA_CHUNK  # so that the size of a chunk changes no bit on the CPU
        self._window, self._ring_rows = workload.window, workload.ring_rows
        self._first_row = 0  # that a cache with a window still has

    @property
    def room(self) -> int:
        """The scratch rows that a tree may take."""
        return min(self.context - len(self.tokens), self._workload.scratch_rows)

    def reusable(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens need not run again. The last always runs, as its logits are wanted."""
        return self._resumable(self._in_common(tokens))

    def prefill(self, tokens: Sequence[int]) -> Floats:
        """Become `tokens`, running only those that are not reusable. Return the last one's logits."""
        for logits in self.prefill_passes(tokens):  # noqa: B007
            pass
        return logits

    def prefill_passes(self, tokens: Sequence[int]) -> Iterator[Floats]:
        """`prefill`, which yields after each pass."""
        self._check_fit(len(tokens))
        common = self._in_common(tokens)
        parted = common < len(self.tokens)
        self.truncate(common)
        start, ends = len(self.tokens), {len(tokens)}
        if self._states:
            # A checkpoint is likeliest to serve where the last text parted from this one, and near its end.
            self._states.keep(start)
            for place in (common if parted else 0, len(tokens) - _UNSETTLED_TOKENS):
                if (length := place - place % DELTA_CHUNK) > start:
                    self._states.keep(length)
                    ends.add(length)
        for end in sorted(ends):
            while len(self.tokens) < end:
                yield self.extend(tokens[len(self.tokens) : min(end, len(self.tokens) + self.chunk)])

    def extend(self, tokens: Sequence[int], shortlist: bool = False) -> Floats:
        """Append tokens, a chunk at a time, and return the last one's logits."""
        self._check_fit(len(self.tokens) + len(tokens))
        for first in range(0, len(tokens), self.chunk):
            chunk = tokens[first : first + self.chunk]
            logits = self.forward(self.transformer.embed(chunk, self.tokens), shortlist=shortlist)
            self.tokens.extend(chunk)
        return np.asarray(logits[-1])

    def truncate(self, length: int) -> None:
        """Keep that many tokens, or fewer if a window or a recurrent state cannot go back to there."""
        if length < len(self.tokens):
            del self.tokens[self._resumable(length) :]
        if self._states:
            self._states.truncate(len(self.tokens))

    def forward(
        self,
        hidden: Floats,
        ahead: int = 0,
        *,
        depths: Sequence[int] | None = None,
        mask: NDArray[np.bool_] | None = None,
        outputs: int = 1,
        sublayers: Sequence[Sublayer] | None = None,
        observe: Observer | None = None,
        shortlist: bool = False,
    ) -> Floats:
        """Run a batch in the scratch rows, from row `ahead` of them on. The sequence stays as it is.

        A tree gives each token's depth below the sequence's end, and a mask as `Batch` describes it.
        `Transformer.forward` explains the other options.
        """
        length = len(self.tokens)
        start, end = length + ahead, length + ahead + len(hidden)
        offsets = range(ahead, ahead + len(hidden)) if depths is None else depths
        if self._states and mask is not None:
            raise ValueError("a recurrent state cannot follow a tree")
        slots = self._states.for_pass(length, start) if self._states else ()
        batch = Batch(np.asarray(offsets, np.int32) + np.int32(length), start, mask, *slots)
        self._first_row = max(self._first_row if start else 0, end - self._ring_rows)
        logits = self.transformer.forward(hidden, batch, self._cache, outputs, sublayers, observe, shortlist)
        if self._states:
            self._states.record(end, batch.write_slot)
        return logits

    def accept(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Append tokens that the whole model has just run, in these ascending scratch rows."""
        length = len(self.tokens)
        if list(rows) != list(range(len(rows))):
            self.transformer.move_cache_rows(self._cache, [length + row for row in rows], length)
        self.tokens.extend(tokens)

    def _in_common(self, tokens: Sequence[int]) -> int:
        most = min(len(self.tokens), len(tokens) - 1)
        return next((index for index in range(most) if self.tokens[index] != tokens[index]), most)

    def _resumable(self, length: int) -> int:
        length = self._states.latest(length) if self._states else length
        return length if max(0, length + 1 - self._window) >= self._first_row else 0

    def _check_fit(self, length: int) -> None:
        if length > self.context:
            raise InputError(
                f"{length} tokens do not fit the context of {self.context}.",
                "Shorten the text or give a larger --context.",
            )
