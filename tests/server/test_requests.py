"""What a request may ask for, and the answer to one that it may not."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.errors import InputError
from ntbench.server import body, schema
from ntbench.server.access import Access
from ntbench.server.errors import ApiError
from ntbench.server.orders import OrderDesk
from tests.server.serving import HI, complete, served

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": HI, "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


REFUSALS = {
    "large": (CHAT, b" " * (body.MAX_BODY_BYTES + 1), {}, 413, "limit of 4"),
    "large, of no stated length": (CHAT, [b" " * 2**20] * 5, {}, 413, "limit of 4"),
    "large, and not yet sent": (CHAT, b"", {"Content_Length": str(10**12)}, 413, "limit of 4"),
    "broken": (CHAT, b'{"messages": [', {}, 400, "not valid JSON"),
    "not UTF-8": (CHAT, b'{"a": "\xff"}', {}, 400, "not valid JSON"),
    "surrogate": (CHAT, user("\ud800"), {}, 400, "not valid JSON"),
    "NaN": (CHAT, ASK | {"temperature": float("nan")}, {}, 400, "not valid JSON"),
    "list": (CHAT, b"[]", {}, 400, "JSON object"),
    "deep": (CHAT, b'{"a":' * 33 + b"1" + b"}" * 33, {}, 400, "32 levels"),
    "very deep": (CHAT, b"[" * 10**6, {}, 400, "32 levels"),
    "wide": (CHAT, {"a": [0] * body.MAX_VALUES}, {}, 400, "300000 JSON values"),
    "wrong key": (CHAT, ASK, {"Authorization": "Bearer sécret"}, 401, "invalid_api_key"),
    "no key": ("/v1/models", None, {"Authorization": ""}, 401, "invalid_api_key"),
    "page": (CHAT, ASK, {"Origin": "http://localhost:3001"}, 403, "--allow-origin"),
    "past the context": (CHAT, user("1" * 2000) | {"stream": True}, {}, 400, "context_length_exceeded"),
    "far past it": (TEXT, {"prompt": "1" * 10**6}, {}, 400, "context_length_exceeded"),
    "tokens past it": (TEXT, {"prompt": [1] * 1024}, {}, 400, "context_length_exceeded"),
    "unknown token": (TEXT, {"prompt": [512]}, {}, 400, "0 to 511"),
    "unknown biased token": (CHAT, ASK | {"logit_bias": {"512": 1}}, {}, 400, "0 to 511"),
    "empty prompt": (TEXT, {"prompt": ""}, {}, 400, "`prompt"),
    "batch": (TEXT, {"prompt": ["a", "b"]}, {}, 400, "one prompt"),
    "no messages": (CHAT, {"messages": []}, {}, 400, "`messages`"),
    "no content": (CHAT, user(None), {}, 400, "no content"),
    "image": (CHAT, user([{"type": "image_url"}]), {}, 400, "should be 'text'"),
    "text for a number": (CHAT, ASK | {"max_tokens": "5"}, {}, 400, "`max_tokens`"),
    "range": (CHAT, ASK | {"top_p": 2}, {}, 400, "top-p cannot be 2"),
    "template variable": (CHAT, ASK | {"chat_template_kwargs": {"messages": []}}, {}, 400, "cannot be set"),
    "no such model": ("/v1/models/other", None, {}, 404, "model_not_found"),
    "no such path": ("/chat/completions", ASK, {}, 404, "ends in /v1"),
    "wrong method": (CHAT, None, {}, 405, "GET"),
    **{
        name: (CHAT, ASK | {name: value}, {}, 400, "unsupported_parameter")
        for name, value in {
            "n": 2, "logprobs": True, "response_format": {"type": "json_object"}, "grammar": "a",
            "min_tokens": 5, "tools": [TOOL], "reasoning_effort": "high",
        }.items()
    },
}  # fmt: skip


@pytest.mark.parametrize("case", REFUSALS)
def test_a_bad_request_gets_its_status_and_the_next_works(server, case):
    path, content, headers, status, words = REFUSALS[case]
    response = server.send(path, content, **headers)
    assert (response.status, list(response.document["error"])) == (
        status,
        ["message", "type", "param", "code"],
    )
    assert words in json.dumps(response.document)
    assert server.send(CHAT, ASK).status == 200


def test_what_changes_nothing_is_accepted(server):
    idle = {"n": 1, "logprobs": False, "user": "a", "stop": None, "tools": [], "grammar": None, "top_k": -1}
    assert server.send(CHAT, ASK | idle).status == 200


def test_an_upload_that_stalls_is_given_up(server, monkeypatch):
    monkeypatch.setattr(body, "MAX_UPLOAD_S", 0.01)
    assert server.send(CHAT, b"{", Content_Length="2").status == 408


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "type", "1"]), inner)
    ),
    max_leaves=4,
)


@given(st.sampled_from([*schema.ChatRequest.model_fields, "prompt"]), _JSON)
def test_any_value_makes_an_order_or_a_400(server, name, value):
    desk = OrderDesk(server.llm, {})
    for take, document in ((desk.chat, ASK), (desk.completion, {"prompt": "a"})):
        try:
            assert take(json.dumps(document | {name: value}).encode()).prompt_ids
        except (ApiError, InputError) as error:
            assert ApiError.of(error).status == 400


def test_the_samplers_are_the_python_apis(server):
    options = {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.3, "seed": 7}
    expected = server.llm.generate("a", max_tokens=16, **options).text
    assert complete(server, False, "a", extra_body=options)[0] == expected
    assert complete(server, False, "a", extra_body=options | {"seed": None})[0] != expected
    assert (
        complete(server, False, "a", top_p=0, temperature=2)[0]
        == server.llm.generate("a", max_tokens=16).text
    )


def test_a_bias_forces_a_token_and_a_penalty_wears_it_down(server):
    options = {"temperature": 0, "max_tokens": 80, "logit_bias": {str(ord("!")): 100}}
    assert complete(server, False, "!" * 80, **options)[0] == "!" * 80
    penalised = complete(server, False, "!" * 80, frequency_penalty=2, **options)[0]
    assert penalised.startswith("!" * 40)  # the prompt does not count
    assert penalised.count("!") < 60


def test_a_reply_that_fills_the_context_says_so(server):
    (full,) = server.send(TEXT, {"prompt": [1] * 1020, "temperature": 0}).document["choices"]
    assert (full["finish_reason"], full["context_full"]) == ("length", True)
    assert "context_full" not in server.send(CHAT, ASK).document["choices"][0]


def test_a_stream_is_server_sent_events(server):
    response = server.send(CHAT, ASK | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.document.endswith(b"}\n\ndata: [DONE]\n\n")


def test_only_an_allowed_page_passes_the_preflight(server):
    def preflight(origin):
        asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
        response = server.send(CHAT, None, "OPTIONS", Origin=origin, Authorization="", **asking)
        return response.headers["access-control-allow-origin"]

    assert (preflight("http://localhost:3000"), preflight("null")) == ("http://localhost:3000", None)
    response = server.send(CHAT, ASK, Origin="http://localhost:3000")
    assert (response.status, response.headers["access-control-allow-origin"]) == (
        200,
        "http://localhost:3000",
    )
    assert server.send("/health", Authorization="").status == 200


def test_without_a_key_only_programs_on_this_machine_are_answered(tiny):
    with served(tiny.paths[0]) as server:
        assert server.send("/v1/models", Host="localhost:8080").status == 200
        assert server.send("/v1/models", Host="localhost.example:8080").status == 403
        assert server.send(CHAT, ASK, Origin="http://localhost:3000", Content_Type="text/plain").status == 403


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Access().listen("0.0.0.0", 0), "needs a key"),
        (lambda: Access().listen("::", 0), "needs a key"),
        (lambda: Access(""), "key is empty"),
        (lambda: Access(origins=("localhost:3000",)), "not an origin"),
    ],
)
def test_an_unsafe_setting_is_refused(monkeypatch, make, words):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It began to listen."))
    with pytest.raises(InputError, match=words):
        make()
