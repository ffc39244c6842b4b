"""A real mixture of experts against the tokens of transformers. It has 2.7 GB, so it is never downloaded."""

import json
import os
from pathlib import Path

import huggingface_hub
import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.convert.importer import import_model
from ntbench.engine.models import open_model
from ntbench.engine.settings import Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

ORACLE = json.loads((Path(__file__).parents[1] / "oracle" / "granite-moe.json").read_text())
SAFE_MARGIN = 0.25  # a rounding can change a token's last expert, which moves the logits by nearly this


@pytest.fixture(scope="module")
def granite_file(tmp_path_factory):
    if named := os.environ.get("NTBENCH_TEST_GRANITE"):
        yield Path(named)
        return
    weights = huggingface_hub.try_to_load_from_cache(ORACLE["model"], "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"run `hf download {ORACLE['model']}`, or name its F16 file in NTBENCH_TEST_GRANITE")
    path = tmp_path_factory.mktemp("granite") / "f16.gguf"
    import_model(str(Path(weights).parent), path, "F16")
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def granite(granite_file):
    model = open_model(granite_file)
    with open_engine(model, Settings(backend="cpu", context=512)) as engine:
        yield Tokenizer(model), engine.sequence


@pytest.mark.parametrize("case", ORACLE["cases"], ids=range(len(ORACLE["cases"])))
def test_granite_in_f16_picks_each_clear_reference_token(granite, case):
    tokenizer, sequence = granite
    assert tokenizer.encode(case["prompt"]) == case["prompt_ids"]
    sequence.truncate(0)
    logits = sequence.extend(case["prompt_ids"])
    for expected, margin in zip(case["greedy_ids"], case["margins"], strict=True):
        assert logits.argmax() == expected or margin < SAFE_MARGIN
        logits = sequence.extend([expected])
