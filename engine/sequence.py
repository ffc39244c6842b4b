"""A text that is being read or generated: its tokens and its KV cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.engine.backends.base import Batch, Floats
from ntbench.engine.models import Sublayer
from ntbench.engine.models.transformer import Observer, Transformer


class TokenSequence:
    """The cache's first rows belong to `tokens`. The rows after them are scratch space for `forward`.

    A token is added only once its pass has ended, so a pass that is interrupted spoils nothing.
    """

    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer
        self.context = transformer.workload.context
        self.batch = transformer.workload.batch
        self.chunk = transformer.workload.most_tokens  # of a prompt
        self.tokens: list[int] = []
        self._cache = transformer.new_cache()

    def reusable(self, tokens: Sequence[int]) -> int:
        """The length of the common prefix. The last token always runs, because its logits are wanted."""
        most = min(len(self.tokens), len(tokens) - 1)
        return next((index for index in range(most) if self.tokens[index] != tokens[index]), most)

    def prefill(self, tokens: Sequence[int]) -> Floats:
        """Become `tokens`, running only those after the common prefix. Return the last one's logits."""
        self.truncate(self.reusable(tokens))
        return self.extend(tokens[len(self.tokens) :])

    def extend(self, tokens: Sequence[int]) -> Floats:
        """Append tokens, a chunk at a time, and return the last one's logits."""
        if len(self.tokens) + len(tokens) > self.context:
            raise InputError(
                f"{len(self.tokens) + len(tokens)} tokens do not fit the context of {self.context}.",
                "Shorten the text or give a larger --context.",
            )
        for first in range(0, len(tokens), self.chunk):
            chunk = tokens[first : first + self.chunk]
            logits = self.forward(self.transformer.embed(chunk))
            self.tokens.extend(chunk)
        return np.asarray(logits[-1])

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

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
    ) -> Floats:
        """Run a batch in the scratch rows, from row `ahead` of them on. The sequence stays as it is.

        A tree gives each token's depth below the sequence's end, and a mask as `Batch` describes it.
        """
        length = len(self.tokens)
        offsets = range(ahead, ahead + len(hidden)) if depths is None else depths
        batch = Batch(np.asarray(offsets, np.int32) + np.int32(length), length + ahead, mask)
        return self.transformer.forward(hidden, batch, self._cache, outputs, sublayers, observe)

    def accept(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Append tokens that the whole model has just run, in these ascending scratch rows."""
        length = len(self.tokens)
        if list(rows) != list(range(len(rows))):
            self.transformer.move_cache_rows(self._cache, [length + row for row in rows], length)
        self.tokens.extend(tokens)
