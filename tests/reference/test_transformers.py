"""Our logits and tokens against those of transformers, frozen by make_logits.py and in the oracle."""

import json
from pathlib import Path

import numpy as np
import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.convert.importer import import_model
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests.engine.convert.checkpoints import seeded_weights, write_checkpoint
from tests.models import smollm2
from tests.reference.running import our_logits

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "logits.json").read_text())
ORACLE = json.loads((DATA.parents[1] / "oracle" / "greedy.json").read_text())["cases"]
SAFE_MARGIN = 0.05


def worst_error(folder, name, change_config=None, change_weights=None):
    """The largest error of any position's logits, relative to their length."""
    case = CASES[name]
    weights = seeded_weights(case["shapes"])
    source = write_checkpoint(
        folder / "source",
        case["config"] | (change_config or {}),
        change_weights(weights) if change_weights else weights,
    )
    import_model(str(source), folder / "model.gguf", "F32")
    with np.load(DATA / "logits.npz") as frozen:
        ours = our_logits(folder / "model.gguf", frozen["tokens"].tolist())[frozen["positions"]]
        return max(np.linalg.norm(ours - frozen[name], axis=1) / np.linalg.norm(frozen[name], axis=1))


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_those_of_transformers(tmp_path, name):
    assert worst_error(tmp_path, name) < 1e-3


@pytest.mark.parametrize("name", ["llama-3-rope", "llama-linear-rope"])
def test_the_logits_would_show_rope_scaling_left_out(tmp_path, name):
    plain = {"rope_theta": CASES[name]["config"]["rope_parameters"]["rope_theta"]}
    assert worst_error(tmp_path, name, {"rope_parameters": plain}) > 0.05


def test_the_logits_would_show_biases_left_out(tmp_path):
    def without_biases(weights):
        return {name: values * ("bias" not in name) for name, values in weights.items()}

    assert worst_error(tmp_path, "qwen2", change_weights=without_biases) > 0.05


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3moe", {"norm_topk_prob": False}),
        ("qwen3moe-stacked-unnormalized", {"norm_topk_prob": True}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("granitemoe", {"embedding_multiplier": 1.0}),
        ("granitemoe", {"attention_multiplier": 32**-0.5}),
        ("granitemoe", {"residual_multiplier": 1.0}),
        ("granitemoe", {"logits_scaling": 1.0}),
    ],
    ids=str,
)
def test_the_logits_would_show_a_setting_of_a_mixture_left_out(tmp_path, name, changes):
    assert worst_error(tmp_path, name, changes) > 0.05


def test_the_expert_count_of_transformers_4_means_the_same(tmp_path):
    assert worst_error(tmp_path, "qwen3moe", {"num_local_experts": None, "num_experts": 6}) < 1e-3


@pytest.mark.parametrize("name", ["llama-3-rope", "llama-linear-rope"])
def test_the_rope_keys_of_transformers_4_mean_the_same(tmp_path, name):
    scaling = dict(CASES[name]["config"]["rope_parameters"])
    scaling["type"] = scaling.pop("rope_type")
    older = {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    assert worst_error(tmp_path, name, older) < 1e-3


@pytest.fixture(scope="module")
def real_f16():
    model = open_model(smollm2("f16"))
    with open_engine(model, Settings(backend="cpu", context=2048)) as engine:
        yield Tokenizer(model), engine.sequence


@pytest.mark.parametrize("case", ORACLE, ids=range(len(ORACLE)))
def test_smollm2_in_f16_gives_the_reference_tokens(real_f16, case):
    tokenizer, sequence = real_f16
    assert tokenizer.encode(case["prompt"]) == case["prompt_ids"]
    assert tokenizer.decode(case["greedy_ids"]) == case["text"]
    sequence.truncate(0)
    logits = sequence.extend(case["prompt_ids"])
    for expected, margin in zip(case["greedy_ids"], case["margins"], strict=True):
        if margin < SAFE_MARGIN:
            break
        assert logits.argmax() == expected
        logits = sequence.extend([expected])
