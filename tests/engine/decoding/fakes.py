"""A transformer that is small enough to sample from thousands of times."""

from types import SimpleNamespace

import numpy as np

from ntbench.engine.backends.base import Workload
from ntbench.engine.selftest import reference
from ntbench.engine.sequence import TokenSequence

VOCABULARY = 5


class TableModel:
    """Looks its logits up by the last two tokens that a row sees, after checking the row's position."""

    def __init__(self, seed=0, blur=0.0, context=256, batch=64, vocabulary=VOCABULARY, classes=None):
        """With `classes` it gives shortlists, as a GPU does."""
        self.classes = classes
        shape = (vocabulary,) * 3
        table = np.random.default_rng(seed).normal(size=shape) * 1.5
        self.table = (table + blur * np.random.default_rng(99).normal(size=shape)).astype(np.float32)
        self.model = SimpleNamespace(config=SimpleNamespace(vocabulary=vocabulary))
        self.workload = Workload(1, 1, 1, (), (), context, batch)

    def logits(self, tokens):
        return self.table[tokens[-2:][0], tokens[-1]]

    def embed(self, tokens, before=()):
        return list(tokens)

    def new_cache(self):
        self.cache = [None] * self.workload.context
        return self.cache

    def forward(self, tokens, batch, cache, outputs, sublayers, observe, shortlist):
        start, end = batch.start, batch.start + len(tokens)
        assert 1 <= len(tokens) <= self.workload.batch
        assert end <= len(cache)
        cache[start:end] = tokens
        rows = []
        for row in range(len(tokens) - outputs, len(tokens)):
            seen = cache[: start + row + 1]
            if batch.mask is not None:
                edge = end - batch.mask.shape[1]
                seen = cache[:edge] + [cache[edge + at] for at in np.flatnonzero(batch.mask[row])]
            assert batch.positions[row] == len(seen) - 1
            rows.append(self.logits(seen))
        if shortlist and self.classes:
            return (
                reference.shortlist(np.array(rows), self.classes).astype(np.float32).reshape(outputs, 2, -1)
            )
        return np.array(rows)

    def move_cache_rows(self, cache, rows, to):
        cache[to : to + len(rows)] = [cache[row] for row in rows]


def table_sequence(**options):
    return TokenSequence(TableModel(**options))


def flat(passes):
    return [token for new in passes for token in new]
