"""Runs a file on our engine and on llama.cpp's tools."""

import json
import re
import subprocess

import numpy as np

from ntbench.engine.assembly import open_engine
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests import needs

WINDOW = 128


def our_logits(path, tokens, **settings):
    with open_engine(open_model(path), Settings(backend="cpu", context=len(tokens), **settings)) as engine:
        return engine.sequence.forward(engine.sequence.transformer.embed(tokens), outputs=len(tokens))


def llama(tool, *arguments):
    command = [needs.program(f"llama-{tool}"), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)
    assert finished.returncode == 0, finished.stderr[-2000:]
    return finished


def llama_tokens(path, text_file):
    return json.loads(
        llama("tokenize", "-m", path, "-f", text_file, "--ids", "--no-escape", "--log-disable").stdout
    )


def llama_perplexity(path, text_file, windows):
    options = ("-c", WINDOW, "-b", WINDOW, "--chunks", windows, "-t", 1, "--no-warmup", "--fit", "off")
    # On a busy machine the tool may exit before its log thread has printed the last lines.
    for _ in range(20):
        finished = llama("perplexity", "-m", path, "-f", text_file, "--no-escape", *options)
        if found := re.search(rf"\[{windows}\]([0-9.]+),", finished.stdout):
            return float(found[1])
    raise AssertionError(finished.stdout + finished.stderr)


def our_perplexity(path, text_file, windows):
    """By llama.cpp's rule: each window starts afresh, and only its second half is scored."""
    tokenizer = Tokenizer(open_model(path))
    tokens, start = tokenizer.encode(text_file.read_text(), special=False), tokenizer.encode("")
    losses = []
    for first in range(0, windows * WINDOW, WINDOW):
        window = start + tokens[first + len(start) : first + WINDOW]
        logits = our_logits(path, window)[WINDOW // 2 : -1].astype(np.float64)
        chosen = logits[np.arange(len(logits)), window[WINDOW // 2 + 1 :]]
        losses.append(np.log(np.exp(logits).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))
