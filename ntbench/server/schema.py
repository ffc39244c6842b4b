"""The requests of OpenAI's API. A parameter that is not listed here is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ntbench.server.errors import ApiError, unsupported

MAX_MESSAGES = 4096
MAX_TOOLS = 256
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256

# They cannot change the answer. There is one model, which answers to any name.
_IGNORED = (
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "prediction", "return_token_ids",
)  # fmt: skip
# What we lack, each with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "suffix": "",
    "response_format": {"type": "text"}, "modalities": ["text"], "verbosity": "medium", "typical_p": 1,
}  # fmt: skip


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _single(value: object) -> object:
    """A batch of one prompt is that prompt."""
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise unsupported("prompt", "Send one prompt in each request.")
        return value[0]
    return value


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Request(_Strict):
    synonyms: ClassVar = {"max_completion_tokens": "max_tokens", "repetition_penalty": "repeat_penalty"}

    max_tokens: Annotated[int | None, Field(ge=1)] = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    cache_prompt: bool = True
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_listed),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_k: Annotated[int | None, Field(ge=-1)] = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        """A null is the same as no value."""
        given = {}
        for name, value in sorted(document.items(), key=lambda item: item[0] in cls.synonyms):
            if value is None or name in _IGNORED:
                continue
            if name not in _NEUTRAL:
                given[cls.synonyms.get(name, name)] = value
            elif value != _NEUTRAL[name]:
                raise unsupported(name)
        if unknown := [name for name in given if name not in cls.model_fields]:
            raise unsupported(unknown[0])
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            first = invalid.errors()[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(400, f"`{param}` is not valid. {first['msg']}.", param=param) from None


class CompletionRequest(Request):
    prompt: Annotated[
        str | Annotated[list[int], Field(fail_fast=True)], Field(min_length=1), BeforeValidator(_single)
    ]
    max_tokens: Annotated[int | None, Field(ge=1)] = 16


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class CalledFunction(_Strict):
    name: str
    arguments: str


class Call(_Strict):
    id: str = ""
    function: CalledFunction


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[list[TextPart], Field(fail_fast=True)] | None, BeforeValidator(_as_parts)
    ] = None
    name: str | None = None
    reasoning_content: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))
    ] = None
    tool_calls: Annotated[list[Call], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_call_id: str | None = None


class Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
