"""A loaded model. The Python API, the command line and the benchmark's workers all use this object."""

import threading
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.progress import Progress, silent
from ntbench.engine.assembly import open_engine
from ntbench.engine.decoding.chat import Message, chat_prompt
from ntbench.engine.decoding.generate import generate
from ntbench.engine.decoding.speculative.prepare import prepare_speculation
from ntbench.engine.models import Model, open_model
from ntbench.engine.planning import Bandwidths
from ntbench.engine.settings import GREEDY, Sampling, Settings
from ntbench.engine.tokenizer import Tokenizer, vocabulary_difference
from ntbench.engine.weights.timeline import Span as Span  # of `LLM.engine.timeline`

if TYPE_CHECKING:
    from ntbench.engine.evaluation import Quality

StopReason = Literal["stop_token", "length"]


@dataclass(frozen=True)
class Generation:
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    text: str
    stop_reason: StopReason = field(default="length", compare=False)
    cached_tokens: int = field(default=0, compare=False)  # the prompt's first, which did not run again


class GenerateOptions(TypedDict, total=False):
    max_tokens: int | None
    ignore_stop: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    seed: int | None


class LLM:
    """Made by `ntbench.load`. Public: `generate`, `stream`, `chat`, `stream_chat`, `context` and `close`."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        tokenizer: Tokenizer | None = None,
        bandwidths: Bandwidths | None = None,
        progress: Progress = silent,
    ) -> None:
        if tokenizer:
            self.tokenizer = tokenizer
        began_s = time.perf_counter()
        draft = open_draft(model, settings.draft)
        self.quality: Quality | None = None  # what a skip leaves
        if settings.skip:
            from ntbench.engine.layer_skip import choose_and_price

            skipped, self.quality = choose_and_price(model, settings, settings.skip, progress)
            settings = replace(settings, skipped=skipped)
        with ExitStack() as stack:
            self.engine = stack.enter_context(open_engine(model, settings, draft, bandwidths, progress))
            self.load_s = time.perf_counter() - began_s
            self.speculation = prepare_speculation(self.engine, progress)
            self._stack = stack.pop_all()
        self.context = self.engine.sequence.context
        self._generating = threading.Lock()
        self._in_pass = threading.RLock()  # keeps another thread from freeing the memory under a pass
        self._release = weakref.finalize(self, self._stack.close)

    def generate(self, prompt: str, **options: Unpack[GenerateOptions]) -> Generation:
        """Continue a prompt, taken as it is."""
        return self._collect(self._encode(prompt), options)

    def stream(self, prompt: str, **options: Unpack[GenerateOptions]) -> Generator[str, None, None]:
        """Like `generate`, but yields the text as it comes."""
        return self._stream(self._start(self._encode(prompt), **options))

    def chat(self, messages: str | Sequence[Message], **options: Unpack[GenerateOptions]) -> Generation:
        """Reply to a conversation, in the model's own chat format."""
        return self._collect(self._encode_chat(messages), {"max_tokens": None, **options})

    def stream_chat(
        self, messages: str | Sequence[Message], **options: Unpack[GenerateOptions]
    ) -> Generator[str, None, None]:
        """Like `chat`, but yields the text as it comes."""
        options.setdefault("max_tokens", None)
        return self._stream(self._start(self._encode_chat(messages), **options))

    def close(self) -> None:
        """Free the model's memory."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        with self._in_pass:
            if self._release.detach():
                del self.engine, self.speculation  # host memory is unmapped with its last reference
                self._stack.__exit__(*error)  # the GPU turns a CUDA error into a message

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self._check_open()
        return Tokenizer(self.engine.model)

    @property
    def mean_tree_size(self) -> float | None:
        return self.speculation.mean_tree_size if self.speculation else None

    def stop_reason(self, token_ids: Sequence[int], ignore_stop: bool) -> StopReason:
        return "stop_token" if token_ids[-1] in self.tokenizer.stop_ids and not ignore_stop else "length"

    def passes(
        self,
        prompt_ids: Sequence[int],
        max_tokens: int | None,
        sampling: Sampling = GREEDY,
        ignore_stop: bool = False,
    ) -> Generator[list[int], None, None]:
        """Yield each pass's tokens, up to the end of the context at most."""
        room = max(1, self.context - len(prompt_ids))
        count = room if max_tokens is None else min(max_tokens, room)
        stop_ids = () if ignore_stop else self.tokenizer.stop_ids
        self._check_open()
        if not self._generating.acquire(blocking=False):
            raise NtbenchError(
                "This model is still generating another text, and its KV cache holds one at a time.",
                "Read that stream to its end or call its close(), then try again.",
            )
        try:
            passes = generate(self.engine.sequence, prompt_ids, count, sampling, stop_ids, self.speculation)
            while True:
                with self._in_pass:
                    self._check_open()
                    new = next(passes, None)
                if new is None:
                    return
                yield new
        finally:
            self._generating.release()

    def _start(
        self,
        prompt_ids: Sequence[int],
        max_tokens: int | None = 128,
        ignore_stop: bool = False,
        **sampling: Any,
    ) -> Generator[list[int], None, None]:
        """Checks a request at once, before its first pass is asked for."""
        if max_tokens is not None and (max_tokens < 1 or max_tokens % 1):
            raise InputError(f"max_tokens cannot be {max_tokens}.", "Give 1 or more, or None for no limit.")
        if len(prompt_ids) >= self.context:
            raise InputError(
                f"The prompt has {len(prompt_ids)} tokens, and fills the context of {self.context}.",
                "Shorten it, or load the model with a larger `context` if the model allows one.",
            )
        return self.passes(prompt_ids, max_tokens, Sampling.seeded(**sampling), ignore_stop)

    def _collect(self, prompt_ids: list[int], options: GenerateOptions) -> Generation:
        self._check_open()
        cached = self.engine.sequence.reusable(prompt_ids)
        with closing(self._start(prompt_ids, **options)) as passes:
            ids = tuple(token for new in passes for token in new)
        reason = self.stop_reason(ids, options.get("ignore_stop", False))
        return Generation(tuple(prompt_ids), ids, self.tokenizer.decode(ids), reason, cached)

    def _stream(self, passes: Generator[list[int], None, None]) -> Generator[str, None, None]:
        with closing(passes):
            yield from self.tokenizer.decode_stream(passes)

    def _encode(self, prompt: str) -> list[int]:
        if not prompt or not isinstance(prompt, str):
            raise InputError(
                "The prompt is empty, or is not a string.", "Give the model some text to continue."
            )
        return self.tokenizer.encode(prompt)

    def _encode_chat(self, messages: str | Sequence[Message]) -> list[int]:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        if not turns or not all(
            isinstance(turn, Mapping) and isinstance(turn.get(key), str)
            for turn in turns
            for key in ("role", "content")
        ):
            raise InputError(
                "The conversation is empty, or a message has no role or no content.",
                'Give a list such as [{"role": "user", "content": "Hello"}].',
            )
        return chat_prompt(self.tokenizer, turns)

    def _check_open(self) -> None:
        if not self._release.alive:
            raise NtbenchError("This model has been closed.", "Load it again with `ntbench.load`.")


def open_draft(model: Model, choice: str | Path | None) -> Model | None:
    """The second model that `choice` names, if any: "self" and "lookup" need none."""
    if choice in (None, "self", "lookup"):
        return None
    path = Path(choice).expanduser()
    if not path.exists():
        raise InputError(f"The draft {choice} does not exist.", "Give a GGUF file, 'self' or 'lookup'.")
    draft = open_model(path)
    if difference := vocabulary_difference(model, draft):
        raise InputError(
            f"The draft {choice} has another vocabulary than {model.paths[0]}: {difference}.",
            "Use a smaller model of the same family, or --draft lookup.",
        )
    return draft
