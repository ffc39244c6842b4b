"""A fixed piece of work whose logits must not depend on where the weights lie."""

import numpy as np

from ntbench.engine.assembly import open_engine
from ntbench.engine.settings import Settings
from tests.models import tiny_model

STREAMED = {
    "mmap": {"resident_share": 0, "ram_share": 0, "source": "mmap"},
    "mmap-advised": {"resident_share": 0, "ram_share": 0, "source": "mmap-advised"},
    "direct": {"resident_share": 0, "ram_share": 0},
    "ram": {"resident_share": 0},
    "three tiers": {"resident_share": 0.4, "ram_share": 0.3},
}

EXPERT_CACHES = {
    "two slots": {"resident_share": 0, "ram_share": 0},
    "one layer": {"resident_share": 0.07, "ram_share": 0.07, "source": "mmap-advised"},
    "three tiers": {"resident_share": 0.2, "ram_share": 0.4},
    "mmap": {"resident_share": 0.6, "ram_share": 0.6, "source": "mmap"},
    "ram": {"resident_share": 0.3},
}


def tiny_mixture(path, **sizes):
    """Two sizes of expert, and so two pools."""
    types = {f"blk.{layer}.ffn_down_exps.weight": "Q6_K" for layer in (0, 2)}
    shape = {"experts": 32, "experts_used": 4, "feed_forward": 256} | sizes
    return tiny_model(path, "q4_k", architecture="qwen3moe", types=types, **shape)


def exercise_experts(sequence):
    """A prompt, enough single tokens to turn the caches over, and then `exercise`."""
    sequence.truncate(0)
    logits = [sequence.prefill(range(5, 45)), *(sequence.extend([token]) for token in range(100, 112))]
    sequence.truncate(0)
    return np.concatenate([logits, exercise(sequence)])


def exercise(sequence):
    """A prompt in two batches, single tokens, a pass over some of the sublayers, and a tree."""
    transformer = sequence.transformer
    logits = [sequence.prefill(range(5, 5 + sequence.batch + 3))]
    logits += [sequence.extend([token]) for token in (30, 31, 32)]
    logits += list(sequence.forward(transformer.embed([9]), sublayers=transformer.sublayers[:3]))
    mask = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    logits += list(sequence.forward(transformer.embed([1, 2, 3]), depths=[0, 1, 1], mask=mask, outputs=3))
    sequence.accept([1, 3], [0, 2])
    logits.append(sequence.extend([4]))
    return np.array(logits)


def two_texts_in_turns(first, second):
    """The logits of two texts whose tokens alternate on two sequences, and those of each text alone."""
    texts, in_turns, alone = (range(5, 12), range(40, 47)), [], []
    for tokens in zip(*texts, strict=True):
        in_turns.append([first.extend(tokens[:1]), second.extend(tokens[1:])])
    for text in texts:
        first.truncate(0)
        alone.append([first.extend([token]) for token in text])
    return np.array(in_turns), np.array(alone).swapaxes(0, 1)


def logits_of(model, backend, **settings):
    with open_engine(model, Settings(backend=backend, context=64, batch=8, **settings)) as engine:
        return exercise(engine.sequence)
