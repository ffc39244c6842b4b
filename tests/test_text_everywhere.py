"""Ends, start tokens, thoughts and the context's limit, in `run`, `chat` and the Python API alike."""

import json

import pytest

import ntbench
from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.flags import naming_arguments
from ntbench.engine.models import open_model
from ntbench.engine.tokenizer import Tokenizer
from ntbench.engine.tokenizer.sentencepiece import SentencePiece
from ntbench.engine.tokenizer.vocabulary import TokenType
from tests.cli.invoking import invoke
from tests.engine.tokenizer.test_tokenizer import SENTENCEPIECE, model_with
from tests.scripted import HARMONY, QWEN, SPECIAL, byte_model, chat_model, script

CPU = {"backend": "cpu", "threads": 1}


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"])
def test_a_coders_end_token_ends_the_text(tmp_path, monkeypatch, end):
    path = byte_model(tmp_path / "coder.gguf", {end: TokenType.USER_DEFINED, "<|im_end|>": TokenType.CONTROL})
    with ntbench.load(path, **CPU) as llm:
        script(monkeypatch, llm.tokenizer, f"pass{end}more")
        generation = llm.generate("def f():")
    assert (generation.text, generation.stop_reason) == ("pass", "stop_token")


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (QWEN + "<think>\n", "hm</think>4"),
        (HARMONY, "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>4"),
    ],
    ids=["tags", "harmony"],
)
def test_a_thought_is_set_apart_and_raw_text_shows_its_marks(tmp_path, monkeypatch, template, reply):
    form = HARMONY if template == HARMONY else QWEN
    model = open_model(byte_model(tmp_path / "m.gguf", SPECIAL[form], template))
    script(monkeypatch, Tokenizer(model), *[reply] * 4)
    chatted = invoke("chat", model, stdin="2 + 2?\n")
    assert (chatted.stdout, chatted.stderr.count("[thinking] hm\n")) == ("4\n", 1)
    assert invoke("run", model, "-p", "a").stdout == reply + "\n"
    with ntbench.load(model.paths[0], **CPU) as llm:
        generation = llm.chat("2 + 2?")
        assert (generation.reasoning, generation.text, *llm.stream_chat("2 + 2?")) == ("hm", "4", "4")


def test_the_api_takes_a_template_and_its_variables(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    with ntbench.load(chat_model(tmp_path, QWEN), chat_template=tmp_path / "chat.jinja", **CPU) as llm:
        reply = llm.chat("you", template_variables={"greeting": "Hi"}, max_tokens=1)
        assert llm.tokenizer.decode(reply.prompt_ids) == "Hi you"


def test_a_prompt_that_begins_with_the_start_token_gets_no_second(tiny):
    document = json.loads(invoke("run", tiny, "-p", "<|begin_of_text|>1", "-n", 1, "--json").stdout)
    assert document["prompt_ids"] == [Tokenizer(tiny).bos_id, ord("1")]


def test_a_reply_that_fills_the_context_is_reported(tiny):
    assert "cut short" in invoke("chat", tiny, "--context", 40, "--temperature", 0, stdin="Hi\n").stderr
    assert json.loads(invoke("run", tiny, "-p", "a", "--context", 9, "--json").stdout)["context_full"]
    with ntbench.load(tiny.paths[0], context=9, **CPU) as llm:
        assert [llm.generate("a", max_tokens=most).context_full for most in (2, 99)] == [False, True]


def test_a_context_past_the_models_own_is_reported(tiny):
    assert "at most 2048" in invoke("run", tiny, "-p", "a", "-n", 1, "--context", 100_000).stderr
    assert "at most 2048" in invoke("chat", tiny, "--context", 100_000, stdin="").stderr
    with pytest.warns(UserWarning, match="at most 2048"):
        ntbench.load(tiny.paths[0], context=100_000, **CPU).close()


def test_a_prompt_near_the_end_of_the_context_gets_what_room_is_left(tmp_path):
    path = byte_model(tmp_path / "m.gguf", {"<|im_end|>": TokenType.CONTROL})
    assert len(ntbench.generate(path, "1" * 2046, backend="cpu").token_ids) == 2


def test_a_huge_prompt_is_refused_after_a_small_part_is_tokenized(tmp_path, monkeypatch):
    path, text, read = model_with(tmp_path, **SENTENCEPIECE), "ab" * 2_000_000, []
    (tmp_path / "prompt").write_text(text)
    merge = SentencePiece._merge
    monkeypatch.setattr(
        SentencePiece, "_merge", lambda self, part: read.append(len(part)) or merge(self, part)
    )
    with ntbench.load(path, **CPU) as llm:
        for refused in (
            lambda: invoke("run", open_model(path), "--prompt-file", tmp_path / "prompt"),
            lambda: ntbench.generate(path, text),
            lambda: llm.generate(text),
            lambda: llm.chat(text),
        ):
            with pytest.raises(InputError, match="fills the context"):
                refused()
    assert sum(read) < len(text) / 20


def test_the_apis_errors_name_arguments(tiny):
    with (
        ntbench.load(tiny.paths[0], context=9, **CPU) as llm,
        pytest.raises(InputError, match="larger `context`"),
    ):
        llm.generate("1" * 9)
    with pytest.raises(NtbenchError) as caught, naming_arguments():
        raise NtbenchError("No a--ram.gguf.", "Run `ntbench plan --ram 1G`, or give --ram, or --source mmap.")
    assert (
        str(caught.value)
        == 'No a--ram.gguf.\nRun `ntbench plan --ram 1G`, or give `ram`, or `source="mmap"`.'
    )
