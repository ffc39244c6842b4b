"""SmolLM2-135M on the GPU, against transformers and against the exact kernels."""

import json
from pathlib import Path

import numpy as np
import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from tests.models import smollm2

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]

CASES = json.loads((Path(__file__).parents[1] / "oracle" / "greedy.json").read_text("utf-8"))["cases"]
LEAST_MARGIN = 0.05


def log_probabilities(model, *, exact, batched):
    """Along each reference text, fed at once or a token at a time."""
    rows = []
    with open_engine(model, Settings(backend="cuda", exact=exact, batch=2048)) as engine:
        sequence = engine.sequence
        for case in CASES:
            tokens = case["prompt_ids"] + case["greedy_ids"]
            sequence.truncate(0)
            if batched:
                rows.extend(sequence.forward(sequence.transformer.embed(tokens), outputs=len(tokens)))
            else:
                rows.extend(sequence.extend([token]) for token in tokens)
    logits = np.array(rows, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_f16_gives_the_references_greedy_tokens():
    with open_engine(open_model(smollm2("f16")), Settings(backend="cuda")) as engine:
        for case in CASES:
            engine.sequence.truncate(0)
            tokens = case["prompt_ids"]
            for expected, margin in zip(case["greedy_ids"], case["margins"], strict=True):
                if margin < LEAST_MARGIN:
                    break
                tokens = [int(engine.sequence.extend(tokens).argmax())]
                assert tokens == [expected], case["prompt"]


@pytest.mark.parametrize("batched", [False, True], ids=["integers", "tensor-cores"])
def test_the_fast_kernels_stay_near_the_exact_ones(batched):
    model = open_model(smollm2("q8_0"))
    exact = log_probabilities(model, exact=True, batched=True)
    fast = log_probabilities(model, exact=False, batched=batched)
    mean_kl = np.mean(np.sum(np.exp(exact) * (exact - fast), axis=1))
    print(f"mean KL {mean_kl:.2g}")
    assert mean_kl < 0.01
