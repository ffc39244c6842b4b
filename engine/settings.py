"""What a user chooses: how a model is loaded, and how its tokens are sampled."""

from dataclasses import dataclass, replace
from pathlib import Path
from random import randrange
from typing import TYPE_CHECKING, Any, Literal

from ntbench.common.errors import InputError

if TYPE_CHECKING:  # the command line imports this module, and `--help` must not wait for NumPy
    from ntbench.engine.backends.base import Workload
    from ntbench.engine.models import Model, Sublayer

BackendName = Literal["cpu", "cuda"]
# "staged" is `direct` on a staged drive that the kernel still has: the fair trial for "nvme".
SourceName = Literal["mmap", "mmap-advised", "direct", "staged", "nvme"]
STAGED_SOURCES = ("staged", "nvme")
OffloadName = Literal["stream", "cpu", "auto"]
KvCacheName = Literal["f16", "q8_0"]
SkipMethod = Literal["cosine", "damage"]

MAX_TREE_SIZE = 512
CHAT_CONTEXT = 4096  # the default wherever the text's length is not known in advance


@dataclass(frozen=True)
class Skip:
    """A fraction of the layers' bytes, or every layer with at least a threshold's cosine."""

    fraction: float | None = None
    threshold: float | None = None
    method: SkipMethod = "cosine"
    text: str | None = None  # to calibrate on, in place of the built-in text

    def __post_init__(self) -> None:
        if self.method not in ("cosine", "damage"):
            raise InputError(f"There is no skip method {self.method!r}.", "Use 'cosine' or 'damage'.")
        if self.fraction is not None and self.threshold is not None:
            raise InputError("A skip has a fraction or a threshold, not both.", "Leave one of them out.")
        if self.fraction is not None and not 0 <= self.fraction < 1:
            raise InputError(
                f"Cannot skip a fraction of {self.fraction:g}.",
                "Give at least 0 and less than 1, such as 0.25.",
            )
        if self.threshold is not None and not 0 < self.threshold <= 1:
            raise InputError(
                f"The skip threshold cannot be {self.threshold:g}.",
                "Give a cosine above 0 and at most 1, such as 0.98.",
            )
        if self.threshold is not None and self.method != "cosine":
            raise InputError(f"The {self.method} method has no threshold.", "Give it a fraction to skip.")


@dataclass(frozen=True)
class Settings:
    backend: BackendName | None = None  # None: CUDA where there is an NVIDIA GPU
    threads: int | None = None  # None: the physical cores that this process may use
    vram_bytes: int | None = None  # all that the process holds on the card; None: what is free
    ram_bytes: int | None = None  # the weights and the ring in host memory; None: what is free
    # The most that the resident and the RAM tier may hold, as shares of the bytes in a pass.
    # They let a benchmark stream a model that would fit. On the CPU the RAM tier is the resident one.
    resident_share: float = 1.0
    ram_share: float = 1.0
    source: SourceName = "direct"
    offload: OffloadName = "stream"
    context: int = 2048
    batch: int = 512
    skip: Skip | None = None  # has `LLM` choose `skipped`
    skipped: frozenset["Sublayer"] = frozenset()
    draft: str | Path | None = None  # a model's file, "self" or "lookup"
    tree_size: int | None = None  # None: from the measured cost of a pass
    exact: bool = False
    kv_cache: KvCacheName = "f16"  # a draft's too

    def workload(self, model: "Model") -> "Workload":
        return model.workload(self.context, self.batch, self.exact, self.kv_cache == "q8_0")

    def sized_for(self, tokens: int) -> "Settings":
        """With a context for just this text. A draft needs more, for its tree."""
        return replace(self, context=tokens + (MAX_TREE_SIZE if self.draft else 0))


@dataclass(frozen=True)
class Sampling:
    """The penalty applies first, then top-k, top-p and min-p, and the temperature last, as in llama.cpp."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    seed: int = 0
    # OpenAI's, which only the server offers. They count the tokens after the prompt.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    prompt_tokens: int = 0

    @classmethod
    def seeded(cls, seed: int | None = 0, **options: Any) -> "Sampling":
        """A seed of None becomes a random one."""
        return cls(**options, seed=randrange(2**31) if seed is None else seed)

    @property
    def shifts_logits(self) -> bool:
        return bool(self.logit_bias or self.presence_penalty or self.frequency_penalty)

    @property
    def takes_the_largest(self) -> bool:
        """Whether the largest logit is always the draw, so that a shortlist is enough."""
        return not (self.temperature or self.shifts_logits) and self.repeat_penalty == 1

    def __post_init__(self) -> None:
        for name, value, valid, wanted in (
            ("temperature", self.temperature, 0 <= self.temperature <= 100, "from 0 (greedy) to 100"),
            ("top-k", self.top_k, self.top_k >= 0, "of 1 or more, or 0 for no limit"),
            ("top-p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1 (no limit)"),
            ("min-p", self.min_p, 0 <= self.min_p <= 1, "from 0 (no limit) to 1"),
            ("repeat penalty", self.repeat_penalty, 0.1 <= self.repeat_penalty <= 10, "from 0.1 to 10"),
            ("presence penalty", self.presence_penalty, abs(self.presence_penalty) <= 2, "from -2 to 2"),
            ("frequency penalty", self.frequency_penalty, abs(self.frequency_penalty) <= 2, "from -2 to 2"),
            ("seed", self.seed, self.seed >= 0, "of 0 or more"),
        ):
            if not valid:
                raise InputError(f"The {name} cannot be {value}.", f"Give a number {wanted}.")


GREEDY = Sampling()
