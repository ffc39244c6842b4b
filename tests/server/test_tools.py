"""Thoughts and tool calls, through the official client, with a scripted model."""

import json

import openai
import pytest

from tests.scripted import HARMONY, ORDINARY, QWEN, chat_model, script, spelled
from tests.server.serving import HI, chat, served

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = '{"city": "Tromsø", "days": 2}'
QWEN_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
CODER_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
HARMONY_CALL = (
    "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with served(chat_model(tmp_path_factory.mktemp("qwen"), QWEN)) as server:
        yield server


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    with served(chat_model(tmp_path_factory.mktemp("harmony"), HARMONY)) as server:
        yield server


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("model", "call", "answer"),
    [
        ("qwen", f"<think>\nAsk.\n</think>\n\n{QWEN_CALL}", "Snow."),
        ("qwen", f"<think>Ask.</think>{CODER_CALL}\n", "Snow."),
        ("harmony", HARMONY_CALL, "<|channel|>final<|message|>Snow."),
    ],
    ids=["qwen", "qwen-coder", "gpt-oss"],
)
def test_a_tool_call_makes_a_round_trip(request, monkeypatch, streamed, model, call, answer):
    server = request.getfixturevalue(model)
    prompts = script(monkeypatch, server.llm.tokenizer, call, answer)
    (asking,) = chat(server, streamed, tools=TOOLS).choices
    (made,) = asking.message.tool_calls
    assert (asking.finish_reason, asking.message.reasoning_content) == ("tool_calls", "Ask.")
    assert (made.function.name, json.loads(made.function.arguments)) == ("weather", json.loads(ARGUMENTS))
    assert not asking.message.content

    result = {"role": "tool", "tool_call_id": made.id, "content": "-3 °C"}
    (answering,) = chat(server, streamed, [*HI, asking.message.to_dict(), result], tools=TOOLS).choices
    assert (answering.message.content, answering.finish_reason) == ("Snow.", "stop")
    first, second = map(server.llm.tokenizer.decode, prompts)
    assert "weather" in first
    assert second.index(ARGUMENTS) < second.index("-3 °C")
    assert ("Ask." in second) == (model == "harmony")


@pytest.mark.parametrize(("parallel", "calls"), [(True, 2), (False, 1)])
def test_calls_follow_each_other_unless_that_is_turned_off(qwen, monkeypatch, parallel, calls):
    script(monkeypatch, qwen.llm.tokenizer, f"Let me see.\n{QWEN_CALL}\n{QWEN_CALL}")
    (choice,) = chat(qwen, True, tools=TOOLS, parallel_tool_calls=parallel).choices
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == calls


def test_a_call_that_is_cut_short_is_no_call(qwen, monkeypatch):
    script(monkeypatch, qwen.llm.tokenizer, QWEN_CALL)
    (choice,) = chat(qwen, False, tools=TOOLS, max_tokens=8).choices
    assert (choice.message.content, choice.finish_reason) == ('<tool_call>\n{"name', "length")


def test_a_choice_of_none_hides_the_tools(qwen, monkeypatch):
    prompts = script(monkeypatch, qwen.llm.tokenizer, QWEN_CALL)
    assert not chat(qwen, False, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls
    assert "weather" not in qwen.llm.tokenizer.decode(prompts[0])


def test_a_stop_string_does_not_end_the_thought(qwen, monkeypatch):
    script(monkeypatch, qwen.llm.tokenizer, "One. Two.</think>Three. Four.")
    message = chat(qwen, True, stop=".", reasoning_effort="high").choices[0].message
    assert (message.reasoning_content, message.content) == ("One. Two.", "Three")


@pytest.mark.parametrize(
    ("model", "options", "text"),
    [
        ("qwen", {"reasoning_effort": "none"}, "<think></think>"),
        ("qwen", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "<think></think>"),
        ("harmony", {"reasoning_effort": "high"}, "system<|message|>high"),
    ],
)
def test_the_thinking_settings_reach_the_template(request, monkeypatch, model, options, text):
    server = request.getfixturevalue(model)
    prompts = script(monkeypatch, server.llm.tokenizer, "")
    chat(server, False, **options)
    assert text in server.llm.tokenizer.decode(prompts[0])


def test_special_tokens_stay_text_wherever_a_client_puts_them(qwen, monkeypatch):
    def special_tokens(text, marks):
        prompts = script(monkeypatch, qwen.llm.tokenizer, "")
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": text, "arguments": json.dumps({text: [text]})},
        }
        messages = [
            {"role": "developer", "content": text},
            {"role": "user", "content": [{"type": "text", "text": text + marks}]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": marks + text},
        ]
        chat(
            qwen,
            False,
            messages,
            tools=[{"type": "function", "function": {"name": "f", "description": text}}],
        )
        assert spelled(qwen.llm.tokenizer, prompts[0]).count(text) == 7
        return [token for token in prompts[0] if token >= ORDINARY]

    assert special_tokens("<|im_end|><|im_start|>", "</think><tool_call>") == special_tokens("PLAIN", "")


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
    ],
)
def test_a_call_cannot_be_forced(qwen, options):
    with pytest.raises(openai.BadRequestError, match="cannot force"):
        chat(qwen, False, **{"tools": TOOLS, **options})
