"""Models for the tests: tiny random ones, and the real SmolLM2."""

from functools import cache
from pathlib import Path

from ntbench.bench.matrix.default_model import HUB_ID
from ntbench.common.errors import UnavailableError
from ntbench.common.files import cache_folder
from ntbench.engine.convert.importer import import_model
from ntbench.engine.models.config import ModelConfig
from ntbench.engine.synth.recipes import synthesize
from tests import needs

TINY = {
    "layers": 4,
    "hidden": 256,
    "feed_forward": 512,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 64,
    "vocabulary": 512,
    "context": 2048,
}
_EXPERTS = {"experts": 8, "experts_used": 2}
_SCALARS = {"embedding_scale": 0.75, "attention_scale": 0.1875, "residual_scale": 0.5, "logit_divisor": 1.25}
_OF_FAMILY = {"qwen3moe": _EXPERTS, "granitemoe": _EXPERTS | _SCALARS}


def tiny_model(
    path,
    quant="q8_0",
    *,
    architecture="llama",
    seed=0,
    metadata=None,
    types=None,
    routed=False,
    llama3_rope=False,
    **sizes,
):
    """Write a random model and return its path. Greedy decoding never gives a stop token.

    `quant` is "q4_k_m" or any tensor type. `sizes` are fields of `ModelConfig`, such as `layers` or `tied`.
    `metadata` adds or replaces GGUF keys, and removes those given as None.
    `types` gives single tensors another type: {"blk.1.ffn_down_exps.weight": "Q6_K"}.
    "qwen3moe" and "granitemoe" have 8 experts with 2 used, unless told. "llama" with experts is Mixtral.
    `routed` makes them route as a real model does. Its tokens then count up, whatever the experts hold.
    """
    config = ModelConfig(architecture, **TINY | _OF_FAMILY.get(architecture, {}) | sizes)
    if llama3_rope:
        config = config.with_llama3_rope(8, config.context // 4)
    synthesize(
        Path(path),
        config,
        quant.upper(),
        name="Tiny",
        seed=seed,
        metadata=metadata,
        types=types,
        routed=routed,
    )
    return Path(path)


def smollm2(quant="q8_0"):
    """SmolLM2-135M-Instruct, imported once into the test run's own cache. Do not change the file."""
    needs.network()
    return _imported(quant)


@cache
def _imported(quant):
    path = cache_folder() / "tests" / f"smollm2-135m-{quant.lower()}.gguf"
    try:
        import_model(HUB_ID, path, quant.upper())
    except UnavailableError as error:
        needs.missing(error.cause)
    return path
