"""The official client, against a real model."""

import pytest

from tests.server.serving import chat, complete, served

QUESTION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of Japan?"},
]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(real):
    with served(real.paths[0], key="secret") as running:
        yield running


def test_the_model_is_listed(server):
    (model,) = server.client.models.list()
    assert "SmolLM2" in model.id
    assert server.client.models.retrieve(model.id) == model


@both_ways
def test_a_chat_gives_the_python_apis_text(server, streamed):
    expected = server.llm.chat(QUESTION, max_tokens=20)
    reply = chat(server, streamed, QUESTION, temperature=0, max_completion_tokens=20)
    assert "Tokyo" in expected.text
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(expected.prompt_ids),
        len(expected.token_ids),
    )


@both_ways
def test_a_completion_gives_the_python_apis_text(server, streamed):
    expected = server.llm.generate("Hello in Japanese is こん", max_tokens=8)
    for prompt in ("Hello in Japanese is こん", expected.prompt_ids):
        text, reason, usage = complete(server, streamed, prompt, temperature=0, max_tokens=8)
        assert (text, reason, usage.total_tokens) == (expected.text, "length", len(expected.prompt_ids) + 8)


@both_ways
def test_a_stop_string_ends_the_text_inside_a_token(server, streamed):
    whole = server.llm.generate("one, two, three,", max_tokens=8).text
    text, reason, usage = complete(server, streamed, "one, two, three,", temperature=0, stop=["x", "ur, fi"])
    assert (text, reason, usage.completion_tokens) == (whole[: whole.index("ur, fi")], "stop", 3)


def test_the_next_turn_reuses_the_conversation(server):
    first = chat(server, False, QUESTION, temperature=0, max_tokens=20, extra_body={"cache_prompt": False})
    messages = [*QUESTION, first.choices[0].message, {"role": "user", "content": "Of Peru?"}]
    second = chat(server, False, messages, max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
