"""Opening mixtures of experts."""

import gguf
import pytest

from ntbench.engine.models import open_model
from tests.models import tiny_model


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "granitemoe"])
def test_finds_each_experts_slices_where_gguf_does(tmp_path, architecture):
    types = {"blk.1.ffn_down_exps.weight": "Q6_K"}
    sizes = {"layers": 2, "experts": 4, "experts_used": 3}
    path = tiny_model(tmp_path / "model.gguf", "q4_k", architecture=architecture, types=types, **sizes)
    theirs = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    model, content = open_model(path), path.read_bytes()
    layers = model.expert_layers(model.sublayers)
    assert [layer.config.formats[2].name for layer in layers] == ["Q4_K", "Q6_K"]
    for layer in layers:
        assert (layer.config.count, layer.config.used) == (4, 3)
        for expert in range(4):
            for stack, extent in zip(layer.tensors, layer.extents(expert), strict=True):
                assert content[extent.offset :][: extent.size_bytes] == theirs[stack.name][expert].tobytes()
