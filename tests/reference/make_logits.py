"""Freezes the logits that transformers gives for small seeded models, so that the tests need no PyTorch.

Run `python -m tests.reference.make_logits` with torch and transformers installed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.engine.convert.checkpoints import CONFIG, seeded_weights

FOLDER = Path(__file__).parent / "data"
TOKENS = np.random.RandomState(0).randint(0, 288, 192).tolist()
POSITIONS = [0, 1, 7, 63, 130, 191]

_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CASES = {
    "llama": {"num_key_value_heads": 2},
    "llama-grouped-queries": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-3-rope": {"rope_parameters": _LLAMA3},
    "llama-linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    "llama-biases": {"attention_bias": True},
    "mistral-head-size": {"model_type": "mistral", "head_dim": 64, "sliding_window": None},
    "mistral-window": {"model_type": "mistral", "sliding_window": 192},
    "qwen2": {"model_type": "qwen2"},
    "qwen2-tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 128},
}


def run_case(changes):
    config = transformers.AutoConfig.for_model(**CONFIG | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    shapes = {name: tuple(values.shape) for name, values in model.named_parameters()}
    with torch.no_grad():
        for name, values in seeded_weights(shapes).items():
            model.get_parameter(name).copy_(torch.from_numpy(values))
        logits = model(torch.tensor([TOKENS])).logits[0, POSITIONS].numpy()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = json.loads(Path(folder, "config.json").read_text())
    return {"config": saved, "shapes": shapes}, logits


if __name__ == "__main__":
    results = {name: run_case(changes) for name, changes in CASES.items()}
    cases = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, (case, _) in results.items())
    (FOLDER / "logits.json").write_text(f"{{\n{cases}\n}}\n")
    logits = {name: values for name, (_, values) in results.items()}
    np.savez(FOLDER / "logits.npz", tokens=TOKENS, positions=POSITIONS, **logits)
