"""Writes small Hugging Face checkpoints with seeded weights, and imports them."""

import json
import zlib

import gguf
import numpy as np
import pytest

from ntbench.common.errors import InputError
from ntbench.engine.convert.importer import import_model
from ntbench.engine.models import open_model
from ntbench.engine.tokenizer.vocabulary import BYTE_LETTERS

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 288,
    "max_position_embeddings": 256,
}
TOKENIZER = {
    "added_tokens": [
        {"id": 257, "content": "<s>", "special": True},
        {"id": 258, "content": "</s>", "special": True},
        {"id": 259, "content": "<think>", "special": False},
    ],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    "model": {
        "type": "BPE",
        "vocab": {text: token for token, text in enumerate([*BYTE_LETTERS, "hi"])},
        "merges": [["h", "i"]],
    },
}
_LAYER = {
    "input_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "post_attention_layernorm": (64,),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
SHAPES = {
    "model.embed_tokens.weight": (288, 64),
    **{f"model.layers.{n}.{name}.weight": shape for n in range(2) for name, shape in _LAYER.items()},
    "model.norm.weight": (64,),
    "lm_head.weight": (288, 64),
}


def seeded_weights(shapes=SHAPES):
    """Values that BF16 and F16 hold exactly, from the one NumPy generator whose stream is frozen."""
    weights = {}
    for name, shape in shapes.items():
        steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-127, 128, shape)
        weights[name] = (1 + steps // 4 / 64 if "norm" in name else steps / 512).astype(np.float32)
    return weights


def write_safetensors(path, weights, element="F32"):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        if element == "BF16":
            content = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            content = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[element]).tobytes()
        table[name] = {
            "dtype": element,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + len(content)],
        }
        data += content
    header = json.dumps(table).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def write_checkpoint(folder, config=CONFIG, weights=None, *, tokenizer=TOKENIZER, element="F32", shards=1):
    weights = seeded_weights() if weights is None else weights
    folder.mkdir(parents=True)
    documents = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
    }
    files = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(weights)
    }
    if shards == 1:
        files = dict.fromkeys(weights, "model.safetensors")
    else:
        documents["model.safetensors.index.json"] = {"weight_map": files}
    for file in set(files.values()):
        write_safetensors(
            folder / file, {name: weights[name] for name in files if files[name] == file}, element
        )
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1))
    return folder


def imported(folder, quantization="F32"):
    import_model(str(folder), folder / "model.gguf", quantization)
    return open_model(folder / "model.gguf")


def refusal(folder, quantization="F32"):
    before = set(folder.iterdir())
    with pytest.raises(InputError) as caught:
        imported(folder, quantization)
    assert str(folder) in caught.value.cause
    assert set(folder.iterdir()) == before
    return str(caught.value)


def read_with_gguf(model, name):
    (tensor,) = (tensor for tensor in gguf.GGUFReader(model.paths[0]).tensors if tensor.name == name)
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type)
