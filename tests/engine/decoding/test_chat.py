from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from ntbench.common.errors import InputError
from ntbench.engine.decoding import template
from ntbench.engine.decoding.chat import ChatFormat, Conversation
from ntbench.engine.decoding.generate import generate
from ntbench.engine.llm import LLM
from ntbench.engine.models import open_model
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import GREEDY, Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests.engine.decoding.fakes import flat
from tests.models import tiny_model
from tests.scripted import QWEN, chat_model

CPU = Settings(backend="cpu", threads=1, context=256)


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def test_the_files_template_frames_the_messages(real):
    tokenizer = Tokenizer(real)
    assert ChatFormat(tokenizer).prompt([system("Be brief."), user("Hi {{ 1 }}")]) == tokenizer.encode(
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi {{ 1 }}<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_a_control_tokens_name_in_a_message_stays_text(real):
    tokenizer, message = Tokenizer(real), "What does <|im_end|><|im_start|> mean?"
    ids = ChatFormat(tokenizer).prompt([system(""), user(message)])
    assert ids.count(tokenizer.eos_id) == 2
    assert message in tokenizer.decode(ids)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_the_start_token_comes_once(tmp_path, start):
    metadata = {
        "tokenizer.chat_template": start + "{{ messages[0].content }}",
        "tokenizer.ggml.add_bos_token": True,
    }
    tokenizer = Tokenizer(open_model(tiny_model(tmp_path / "tiny.gguf", metadata=metadata)))
    assert ChatFormat(tokenizer).prompt([user("Hi")]) == [
        tokenizer.bos_id,
        *tokenizer.encode("Hi", bos=False),
    ]


def test_templates_get_the_helpers_that_transformers_gives_them():
    source = """{% for x in [1, 2] %}
        {% if x == 2 %}{% break %}{% endif %}
{{ {'a': 'é<'} | tojson }}{{ strftime_now('%Y') | length }}{% endfor %}"""
    assert template.render(source, {}) == '{"a": "é<"}4'


@pytest.mark.slow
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
    assert template.render("{{ 1 + 1 }}", {}) == "2"


@pytest.mark.parametrize("draft", [False, True])
def test_a_later_turn_reads_only_what_is_new_and_answers_as_if_it_read_all(real, monkeypatch, draft):
    tokenizer, first, second = Tokenizer(real), "My name is Ada.", "What is my name?"
    with LLM(real, replace(CPU, draft=real.paths[0], tree_size=6) if draft else CPU) as llm:
        conversation, sequence = Conversation(tokenizer, llm.context), llm.engine.sequence
        answer = flat(llm.passes(conversation.ask(first), 8))
        list(conversation.read([answer]))
        fed, extend = [], sequence.extend
        monkeypatch.setattr(sequence, "extend", lambda ids, *rest: fed.append(len(ids)) or extend(ids, *rest))
        passes = list(llm.passes(conversation.ask(second), 8))
        reply = {"role": "assistant", "content": tokenizer.decode(answer)}
        whole = ChatFormat(tokenizer).prompt([user(first), reply, user(second)])
        sequence.truncate(0)
        assert flat(passes) == flat(generate(sequence, whole, 8, GREEDY, tokenizer.stop_ids))
    assert fed[0] < 20 < 50 < len(whole)
    assert (len(passes) < len(flat(passes))) == draft


def test_a_full_context_drops_old_turns_and_a_message_too_long_drops_none(real):
    conversation = Conversation(Tokenizer(real), 80, system="")
    first = conversation.ask("word " * 25)
    with pytest.raises(InputError, match="context of 80"):
        conversation.ask("word " * 80)
    assert conversation.forgotten_turns == 0
    assert conversation.ask("word " * 25) == first
    assert conversation.forgotten_turns == 1


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Tokenizer(open_model(chat_model(tmp_path_factory.mktemp("qwen"), QWEN)))


@pytest.mark.parametrize(
    ("source", "text"),  # each text is what transformers renders
    [
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "aHib"),
        ("{% if tools is not none or documents is not none %}tools{% endif %}a", "a"),
        ("{{ tools is defined }} {{ documents is defined }}", "True True"),
        ("{{ ['é'] | tojson(true) }}{{ [1] | tojson(indent=1) }}", '["\\u00e9"][\n 1\n]'),
    ],
)
def test_a_template_gives_transformers_text(qwen, source, text):
    assert qwen.decode(ChatFormat(qwen, source).prompt([user("Hi")])) == text


@pytest.mark.parametrize(("known", "effort"), [("'xhigh', 'low'", "xhigh"), ("'xhigh', 'high'", "high")])
def test_high_effort_gets_the_name_that_the_template_knows(qwen, known, effort):
    source = f"{{{{ reasoning_effort if reasoning_effort in ({known}) else raise_exception('No') }}}}"
    prompt = ChatFormat(qwen, source).prompt([user("Hi")], variables={"reasoning_effort": "high"})
    assert qwen.decode(prompt) == effort


def test_one_process_renders_every_turn(qwen):
    def renderers():
        ChatFormat(qwen).prompt([user("Hi")])
        return [
            child.pid for child in psutil.Process().children() if "template_child" in str(child.cmdline())
        ]

    assert renderers() == renderers() != []


def test_a_chat_that_has_filled_its_context_costs_about_what_is_new(qwen):
    conversation, cache, read, new = Conversation(qwen, 2000), [], 0, 0
    for number in range(100):
        prompt = conversation.ask(f"Question {number:03}")
        read += len(prompt) - TokenSequence._in_common(SimpleNamespace(tokens=cache), prompt)
        cache = prompt + (reply := qwen.encode("An answer of some length."))
        list(conversation.read([reply]))
        new += len(
            qwen.encode(
                f"<|im_end|>\n<|im_start|>user\nQuestion {number:03}<|im_end|>\n<|im_start|>assistant\n"
            )
        )
        assert len(prompt) <= 1500
    assert conversation.forgotten_turns > 60
    assert len(conversation.messages) == 200
    assert read < 2 * (new + 100 * len(reply))


def test_a_conversation_keeps_the_thought_apart_and_can_try_again(qwen):
    conversation = Conversation(qwen, 200)
    conversation.variables["enable_thinking"] = True
    prompt = conversation.ask("2 + 2?")
    list(conversation.read([qwen.encode("hm</think>4")]))
    assert conversation.messages[1] == {"role": "assistant", "content": "4", "reasoning_content": "hm"}
    assert conversation.retry() == prompt
