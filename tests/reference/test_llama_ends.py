"""The tokens that end a text, against those that llama.cpp lists."""

import re

import pytest

from ntbench.engine.models import open_model
from ntbench.engine.tokenizer import Tokenizer
from ntbench.engine.tokenizer.vocabulary import TokenType
from tests.reference.running import llama
from tests.scripted import byte_model


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "<|endoftext|> <|fim_prefix|> <|fim_pad|> <|repo_name|> <|file_sep|> <|im_start|> </s> <|im_end|>",
        "<|start|> <|end|> <|call|> <|endoftext|> <|return|>",
        "<fim_pad> <reponame> <|end|> <|eot_id|> <|eom_id|> <end_of_turn> <eos> <|end_of_text|> <other>",
    ],
    ids=["qwen", "gpt-oss", "others"],
)
def test_the_end_tokens_are_llama_cpps(tmp_path, names):
    path = byte_model(tmp_path / "model.gguf", dict.fromkeys(names.split(), TokenType.CONTROL))
    listed = re.findall(r"EOG token += (\d+)", llama("tokenize", "-m", path, "-p", "a").stderr)
    assert Tokenizer(open_model(path)).stop_ids == set(map(int, listed))
