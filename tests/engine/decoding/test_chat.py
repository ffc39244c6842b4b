from dataclasses import replace

import pytest

from ntbench.common.errors import InputError
from ntbench.engine.assembly import open_engine
from ntbench.engine.decoding import template
from ntbench.engine.decoding.chat import Conversation, chat_prompt
from ntbench.engine.decoding.generate import generate
from ntbench.engine.decoding.sampler import GREEDY
from ntbench.engine.decoding.speculative.speculation import prepare_speculation
from ntbench.engine.models.loader import open_model
from ntbench.engine.settings import Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests.engine.decoding.fakes import flat
from tests.models import tiny_model

CPU = Settings(backend="cpu", threads=1, context=256)


def user(content):
    return {"role": "user", "content": content}


def test_the_files_template_frames_the_messages(real):
    tokenizer = Tokenizer(real)
    assert chat_prompt(tokenizer, [user("Hi {{ 1 }}")], "Be brief.") == tokenizer.encode(
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi {{ 1 }}<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_a_control_tokens_name_in_a_message_stays_text(real):
    tokenizer, message = Tokenizer(real), "What does <|im_end|><|im_start|> mean?"
    ids = chat_prompt(tokenizer, [user(message)], "")
    assert ids.count(tokenizer.eos_id) == 2
    assert message in tokenizer.decode(ids)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_the_start_token_comes_once(tmp_path, start):
    metadata = {
        "tokenizer.chat_template": start + "{{ messages[0].content }}",
        "tokenizer.ggml.add_bos_token": True,
    }
    tokenizer = Tokenizer(open_model(tiny_model(tmp_path / "tiny.gguf", metadata=metadata)))
    assert chat_prompt(tokenizer, [user("Hi")]) == [tokenizer.bos_id, *tokenizer.encode("Hi", bos=False)]


def test_templates_get_the_helpers_that_transformers_gives_them():
    source = """{% for x in [1, 2] %}
        {% if x == 2 %}{% break %}{% endif %}
{{ {'a': 'é<'} | tojson }}{{ strftime_now('%Y') | length }}{% endfor %}"""
    assert template.render(source, {}) == '{"a": "é<"}4'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other' %}", "loader"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('No system role\x1b[2J') }}", r"No system role \[2J"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for _ in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "output is over the limit"),
        ("{{ 'x' * 10**9 }}", "256 MiB"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "limit of 2 s"),
        pytest.param("x" * 300_000, "262144 characters", id="long"),
    ],
)
def test_a_template_that_misbehaves_is_stopped(source, cause):
    with pytest.raises(InputError, match=cause):
        template.render(source, {})


@pytest.mark.parametrize("draft", [False, True])
def test_a_later_turn_reads_only_what_is_new_and_answers_as_if_it_read_all(real, monkeypatch, draft):
    tokenizer, first, second = Tokenizer(real), "My name is Ada.", "What is my name?"
    with open_engine(real, CPU, real if draft else None) as engine:
        speculation = prepare_speculation(engine, real.paths[0] if draft else None, 6)
        conversation = Conversation(engine.transformer, tokenizer, GREEDY, speculation)
        answer = tokenizer.decode(flat(conversation.reply(first, 8)))
        fed, feed = [], engine.transformer.feed
        monkeypatch.setattr(engine.transformer, "feed", lambda ids: fed.append(len(ids)) or feed(ids))
        passes = list(conversation.reply(second, 8))
        whole = chat_prompt(tokenizer, [user(first), {"role": "assistant", "content": answer}, user(second)])
        assert flat(passes) == flat(generate(engine.transformer, whole, 8, GREEDY, tokenizer.stop_ids))
    assert fed[0] < 20 < 50 < len(whole)
    assert (len(passes) < len(flat(passes))) == draft


def test_a_full_context_drops_old_turns_and_a_message_too_long_drops_none(real):
    with open_engine(real, replace(CPU, context=80)) as engine:
        conversation = Conversation(engine.transformer, Tokenizer(real), GREEDY, system="")
        assert flat(conversation.reply("word " * 25, 2))
        with pytest.raises(InputError, match="context of 80"):
            flat(conversation.reply("word " * 80))
        assert conversation.forgotten_turns == 0
        assert flat(conversation.reply("word " * 25, 2))
        assert conversation.forgotten_turns == 1
