"""A transformer that is small enough to sample from thousands of times."""

from types import SimpleNamespace

import numpy as np

VOCABULARY = 5


class TableModel:
    """Looks its logits up by the last two tokens that a row sees, after checking the row's position."""

    def __init__(self, seed=0, blur=0.0, context=256, batch=64, vocabulary=VOCABULARY):
        shape = (vocabulary,) * 3
        table = np.random.default_rng(seed).normal(size=shape) * 1.5
        self.table = (table + blur * np.random.default_rng(99).normal(size=shape)).astype(np.float32)
        self.model = SimpleNamespace(architecture=SimpleNamespace(vocabulary=vocabulary))
        self.context, self.batch = context, batch
        self.cache, self.pass_sizes = [], []

    @property
    def length(self):
        return len(self.cache)

    def logits(self, tokens):
        return self.table[tokens[-2:][0], tokens[-1]]

    def embed(self, tokens):
        return list(tokens)

    def feed(self, tokens):
        for first in range(0, len(tokens), self.batch):
            logits = self.forward(tokens[first : first + self.batch])
        return logits[-1]

    def forward(self, tokens, *, positions=None, mask=None, outputs=1, sublayers=None):
        start = self.length
        self.cache += tokens
        self.pass_sizes.append(len(tokens))
        assert 1 <= len(tokens) <= self.batch
        assert self.length <= self.context
        rows = []
        for row in range(len(tokens) - outputs, len(tokens)):
            seen = self.cache[: start + row + 1]
            if mask is not None:
                edge = self.length - mask.shape[1]
                seen = self.cache[:edge] + [self.cache[edge + at] for at in np.flatnonzero(mask[row])]
            assert positions is None or positions[row] == len(seen) - 1
            rows.append(self.logits(seen))
        return np.array(rows)

    def keep(self, length, rows=()):
        assert length <= self.length
        self.cache = self.cache[:length] + [self.cache[row] for row in rows]


def flat(passes):
    return [token for new in passes for token in new]
