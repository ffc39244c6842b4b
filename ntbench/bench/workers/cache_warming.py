"""Warms the expert caches on a text of its own, since one that the measurement repeats would flatter them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ntbench.common.progress import Progress
from ntbench.engine.llm import LLM, ExpertCounts

PROMPT_TOKENS = 16
COLD_TOKENS = 32
MOST_TOKENS = 2048
TIME_FACTOR = 8  # of a profile's `seconds`
# The misses have settled when they fall by less than this, relative or absolute, as the text doubles.
_SETTLED_FALL, _SETTLED_POINTS = 0.1, 0.005


@dataclass(frozen=True)
class Warming:
    """The cold start runs straight after loading, while RAM is still being filled."""

    cold_first_token_s: float
    cold_tokens_per_s: float
    cold_counts: ExpertCounts
    tokens: int
    settled: bool


def warm_caches(llm: LLM, text: Sequence[int], limit_s: float, progress: Progress) -> Warming:
    """Decode a given text, because a model that is left to itself may loop."""
    engine, sequence = llm.engine, llm.engine.sequence
    tokens = text[PROMPT_TOKENS:]
    totals: list[ExpertCounts] = []  # after the prompt, and after each token

    def step(token_ids: Sequence[int]) -> None:
        if len(sequence.tokens) + len(token_ids) > sequence.context:
            sequence.truncate(0)
        sequence.extend(token_ids[: sequence.context])
        totals.append(engine.expert_counts() or ExpertCounts())

    def decode(count: int, limit_s: float) -> float:
        began_s = time.perf_counter()
        for token in tokens[len(totals) - 1 : count]:
            progress("Warming the expert caches", len(totals) - 1, len(tokens))
            step([token])
            if has_settled(totals) or time.perf_counter() - began_s > limit_s:
                break
        return time.perf_counter() - began_s

    began_s = time.perf_counter()
    step(text[:PROMPT_TOKENS])
    first_token_s = time.perf_counter() - began_s
    cold_s = decode(COLD_TOKENS, limit_s / 2)
    cold = (len(totals) - 1) / cold_s, totals[-1].since(totals[0])
    engine.wait_until_filled(progress)
    decode(len(tokens), limit_s - cold_s)
    return Warming(first_token_s, *cold, len(totals) - 1, has_settled(totals))


def has_settled(totals: Sequence[ExpertCounts]) -> bool:
    """Compares the text's last half with the quarter before it, every `COLD_TOKENS` after the cold start."""
    count = len(totals) - 1
    if count <= COLD_TOKENS or count % COLD_TOKENS:
        return False
    early = _misses(totals[count // 2].since(totals[count // 4]))
    late = _misses(totals[count].since(totals[count // 2]))
    falls = zip(early, late, strict=True)
    return all(before - after <= max(_SETTLED_FALL * before, _SETTLED_POINTS) for before, after in falls)


def _misses(counts: ExpertCounts) -> tuple[float, float]:
    """In VRAM, and in both memories."""
    asked = max(1, counts.asked)
    return 1 - counts.vram_hits / asked, counts.drive_reads / asked
