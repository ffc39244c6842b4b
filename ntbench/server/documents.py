"""A job's events as OpenAI's JSON: one document, or a stream of chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import count
from typing import Any

from ntbench.engine.decoding.replies import Answer, Part, Thought, ToolCall, joined
from ntbench.server.errors import ApiError
from ntbench.server.jobs import Event, Job, Outcome

Json = dict[str, Any]


class Completion:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model_name: str) -> None:
        self._job = job
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> Json:
        *parts, outcome = [event async for batch in self._job.batches() for event in batch]
        if isinstance(outcome, ApiError):
            raise outcome
        assert isinstance(outcome, Outcome)
        choice = _choice(self._content([part for part in parts if isinstance(part, Part)]), outcome)
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": _usage(outcome)}

    async def stream(self) -> AsyncIterator[str]:
        """Server-sent events. The status has been sent by then, so an error is an event too."""
        async for batch in self._job.batches():
            yield "".join(_event(chunk) for event in batch for chunk in self._chunks(event))
        yield "data: [DONE]\n\n"

    def _chunks(self, event: Event) -> Iterator[Json]:
        with_usage = self._job.order.request.stream_options.include_usage
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if with_usage else {})}
        if isinstance(event, ApiError):
            yield event.document()
        elif isinstance(event, Outcome):
            yield {**head, "choices": [_choice(self._delta(None), event)]}
            if with_usage:
                yield {**head, "choices": [], "usage": _usage(event)}
        else:
            yield {**head, "choices": [_choice(self._delta(event))]}

    def _content(self, parts: Sequence[Part]) -> Json:
        return {"text": joined(parts, Answer)}

    def _delta(self, part: Part | None) -> Json:
        return self._content([part] if part else [])


class ChatCompletion(Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, model_name: str) -> None:
        super().__init__(job, model_name)
        self._opening: Json = {"role": "assistant", "content": ""}
        self._call_indices = count()

    def _content(self, parts: Sequence[Part]) -> Json:
        message: Json = {"role": "assistant", "content": joined(parts, Answer)}
        if thought := joined(parts, Thought):
            message["reasoning_content"] = thought
        if calls := [_call(part) for part in parts if isinstance(part, ToolCall)]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def _delta(self, part: Part | None) -> Json:
        delta, self._opening = self._opening, {}
        if isinstance(part, ToolCall):
            delta["tool_calls"] = [{"index": next(self._call_indices), **_call(part)}]
        elif part:
            delta["reasoning_content" if isinstance(part, Thought) else "content"] = part.text
        return {"delta": delta}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _choice(content: Json, outcome: Outcome | None = None) -> Json:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": outcome and outcome.finish_reason}
    return choice | {"context_full": True} if outcome and outcome.context_full else choice


def _usage(outcome: Outcome) -> Json:
    return {
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.completion_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
    }


def _event(document: Json) -> str:
    """In ASCII, because some clients take U+2028 and its like for the end of a line."""
    return f"data: {json.dumps(document)}\n\n"
