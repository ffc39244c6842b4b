"""A fixed piece of work whose logits must not depend on where the weights lie."""

import numpy as np

from ntbench.engine.assembly import open_engine
from ntbench.engine.settings import Settings

STREAMED = {
    "mmap": {"resident_share": 0, "ram_share": 0, "source": "mmap"},
    "mmap-advised": {"resident_share": 0, "ram_share": 0, "source": "mmap-advised"},
    "direct": {"resident_share": 0, "ram_share": 0},
    "ram": {"resident_share": 0},
    "three tiers": {"resident_share": 0.4, "ram_share": 0.3},
}


def exercise(transformer):
    """A prompt in two batches, single tokens, a pass over some of the sublayers, and a tree."""
    logits = [transformer.feed(list(range(5, 5 + transformer.batch + 3)))]
    logits += [transformer.feed([token]) for token in (30, 31, 32)]
    length = transformer.length
    logits += list(transformer.forward(transformer.embed([9]), sublayers=transformer.sublayers[:3]))
    transformer.keep(length)
    mask = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    positions = [length, length + 1, length + 1]
    logits += list(
        transformer.forward(transformer.embed([1, 2, 3]), positions=positions, mask=mask, outputs=3)
    )
    transformer.keep(length, [length, length + 2])
    logits.append(transformer.feed([4]))
    return np.array(logits)


def logits_of(model, backend, **settings):
    with open_engine(model, Settings(backend=backend, context=64, batch=8, **settings)) as engine:
        return exercise(engine.transformer)
