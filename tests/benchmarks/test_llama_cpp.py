"""The CPU back end against llama.cpp, in turns on the same files with the same threads.

`pip install llama-cpp-python` compiles a llama.cpp for this CPU. A generic build is no peer.
"""

import statistics
import time
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.convert.importer import import_model
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from tests import needs
from tests.models import smollm2

llama_cpp = pytest.importorskip("llama_cpp")

ROUNDS = 5
PROMPT_TOKENS = 128
DECODED_TOKENS = 16


def rates(reset, feed, tokens):
    """Tokens per second, for the prompt and for the single tokens after it."""
    reset()
    began_s = time.perf_counter()
    feed(tokens[:PROMPT_TOKENS])
    prompted_s = time.perf_counter()
    for token in tokens[PROMPT_TOKENS:]:
        feed([token])
    return PROMPT_TOKENS / (prompted_s - began_s), DECODED_TOKENS / (time.perf_counter() - prompted_s)


def granite(folder, quant):
    """A real mixture of experts. Its download has 2.7 GB."""
    path = folder / f"granite-{quant}.gguf"
    if not path.exists():
        needs.network()
        import_model("ibm-granite/granite-3.1-1b-a400m-instruct", path, quant.upper())
    return path


@pytest.mark.parametrize("name", ["1b-q4_k_m", "1b-q8_0", "smollm2-q8_0", "granite-q8_0"])
def test_resident_model_against_llama_cpp(target, synthetic, models_folder, name):
    size, quant = name.split("-")
    real = {"smollm2": smollm2, "granite": partial(granite, models_folder)}.get(size)
    model = open_model(real(quant)) if real else synthetic(size, quant)
    tokens = np.random.default_rng(0).integers(1000, 30000, PROMPT_TOKENS + DECODED_TOKENS).tolist()
    with ExitStack() as stack:
        engine = stack.enter_context(open_engine(model, Settings(backend="cpu", context=512)))
        threads = engine.settings.threads
        options = {"n_ctx": 512, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
        runners = [(lambda: engine.sequence.truncate(0), engine.sequence.extend)]
        for flash_attention in (False, True):
            peer = llama_cpp.Llama(str(model.paths[0]), flash_attn=flash_attention, **options)
            stack.enter_context(closing(peer))
            runners.append((peer.reset, peer.eval))
        rounds = [[rates(*runner, tokens) for runner in runners] for _ in range(1 + ROUNDS)][1:]
    for index, (phase, at_least) in enumerate([("prompt", 1.0), ("decode", 1.0)]):
        ours, *peers = (
            statistics.median(taken[index] for taken in runner) for runner in zip(*rounds, strict=True)
        )
        target(f"{phase} tokens/s", ours)
        target(f"llama.cpp's {phase} tokens/s, with the better of its attentions", max(peers))
        target(f"{phase} speed over llama.cpp's", ours / max(peers), at_least=at_least)
