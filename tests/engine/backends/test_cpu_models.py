"""What the kernels' rounding does to whole models."""

import numpy as np
import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.evaluation.texts import builtin_text
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests.models import smollm2, tiny_model


def all_logits(sequence, tokens):
    return sequence.forward(sequence.transformer.embed(tokens), outputs=len(tokens))


@pytest.mark.slow
def test_logits_are_the_same_one_by_one_and_in_a_batch(instruction_set, tmp_path):
    model, tokens = open_model(tiny_model(tmp_path / "tiny.gguf", "q4_k_m")), list(range(100, 170))
    with open_engine(model, Settings(backend="cpu")) as engine:
        one_by_one = [engine.sequence.extend([token]) for token in tokens]
        engine.sequence.truncate(0)
        np.testing.assert_array_equal(all_logits(engine.sequence, tokens), one_by_one)


def test_int8_activations_keep_a_real_model_within_a_kl_of_a_hundredth():
    model = open_model(smollm2("q8_0"))
    tokens = Tokenizer(model).encode(builtin_text("held-out"))[:96]

    def log_probabilities(exact):
        with open_engine(model, Settings(backend="cpu", exact=exact)) as engine:
            logits = all_logits(engine.sequence, tokens).astype(np.float64)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    exact, fast = log_probabilities(True), log_probabilities(False)
    assert 0 < np.mean(np.sum(np.exp(exact) * (exact - fast), axis=1)) < 0.01
