"""Speculation at full size: the synthetic 70B on 24 GiB with the 1B as its draft, acceptance simulated."""

import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from statistics import median

import pytest

from ntbench.common.sizes import GIB
from ntbench.engine.decoding.generate import generate
from ntbench.engine.decoding.speculative.prepare import fixed_speculation
from ntbench.engine.decoding.speculative.tree import Node, run_nodes
from ntbench.engine.llm import LLM
from ntbench.engine.models import open_model
from ntbench.engine.planning import forecast_draft, machine, make_plans
from ntbench.engine.planning.batches import guess_bandwidths
from ntbench.engine.settings import Settings
from ntbench.engine.synth import write_synthetic
from tests.engine.decoding.fakes import flat

CARD = Settings(backend="cuda", vram_bytes=24 * GIB, offload="auto")
PROMPT = list(range(1000, 1032))
TOKENS = 256
WARM_STEPS, TIMED_STEPS = 3, 12


@pytest.fixture(scope="module")
def llm(models_folder):
    if not machine.find_gpu():
        pytest.skip("there is no NVIDIA GPU")
    target, draft = models_folder / "70b-q4_k_m-target.gguf", models_folder / "1b-q4_k_m-draft.gguf"
    for path, size, role in ((target, "70b", "target"), (draft, "1b", "draft")):
        if not path.exists():
            write_synthetic(path, size, "Q4_K_M", role=role)
    with LLM(open_model(target), replace(CARD, draft=draft).sized_for(len(PROMPT) + TOKENS)) as llm:
        yield llm


def test_256_tokens_from_a_first_start(benchmark, target, llm):
    """Nothing is remembered, and every pass since the load counts, the prompt's too."""
    assert not llm.speculation.verifying.timings
    started_s = time.perf_counter()
    passes = benchmark.pedantic(lambda: list(llm.passes(PROMPT, TOKENS)))
    elapsed_s = time.perf_counter() - started_s
    engine = llm.engine
    draft, bandwidths = engine.draft.transformer.model, guess_bandwidths(engine.settings)
    target("load, s", llm.load_s)
    target("tok/s, simulated acceptance", TOKENS / elapsed_s, at_least=15)
    target("tokens a pass, simulated", (TOKENS - 1) / (len(passes) - 1))
    target("tree size", llm.mean_tree_size)
    target("verifying, share of the time", sum(s for _, s in llm.speculation.verifying.timings) / elapsed_s)
    target("slowest pass, ms", 1000 * max(s for _, s in llm.speculation.verifying.timings))
    target("projected, tok/s", forecast_draft(engine.model, draft, engine.settings, bandwidths).tokens_per_s)
    assert flat(passes) == list(range(PROMPT[-1] + 1, PROMPT[-1] + 1 + TOKENS))


def pass_s(sequence, size, count=3):
    root, times_s = Node(0), []
    for _ in range(count + 1):
        started_s = time.perf_counter()
        run_nodes(sequence, [root, *(Node(token, (root,)) for token in range(1, size))], shortlist=True)
        times_s.append(time.perf_counter() - started_s)
    return median(times_s[1:])


def timed(monkeypatch, spent, name, owner, method):
    """Adds the method's time to `spent[name]`, and its calls and rows to two other keys."""
    run = getattr(owner, method)

    def timing(first, *others, **options):
        started_s = time.perf_counter()
        result = run(first, *others, **options)
        spent.update({name: time.perf_counter() - started_s, (name, "calls"): 1, (name, "rows"): len(first)})
        return result

    monkeypatch.setattr(owner, method, timing)


def test_a_step_with_a_tree_of_256(benchmark, target, llm, monkeypatch):
    engine, spent = llm.engine, Counter()
    speculation = fixed_speculation(llm.speculation.draft, 256)
    passes = generate(engine.sequence, PROMPT, TOKENS, speculation=speculation)
    list(islice(passes, 1 + WARM_STEPS))
    with monkeypatch.context() as patch:
        timed(patch, spent, "model", engine.sequence, "forward")
        timed(patch, spent, "draft", engine.draft, "forward")
        timed(patch, spent, "guessing", speculation.draft, "guess")
        started_s = time.perf_counter()
        steps = benchmark.pedantic(lambda: list(islice(passes, TIMED_STEPS)))
        step_s = (time.perf_counter() - started_s) / len(steps)
    parts = Counter({name: total / len(steps) for name, total in spent.items()})

    # A pass of 3 tokens uploads all that is not resident, as `--offload stream` does for one.
    plain_s = pass_s(engine.sequence, 3)
    streamed = replace(engine.settings, offload="stream")
    with_draft, alone = (
        make_plans(engine.model, streamed, None, draft).model.traffic.link
        for draft in (engine.draft.transformer.model, None)
    )
    target("plain pass beside the draft, ms", 1000 * plain_s)
    target("step, ms", 1000 * step_s)
    target("  the model's pass, ms", 1000 * parts["model"])
    target("  the draft's passes, ms", 1000 * parts["draft"])
    target("  the draft's embeddings, masks and logits, ms", 1000 * (parts["guessing"] - parts["draft"]))
    target("  growing and accepting, ms", 1000 * (step_s - parts["model"] - parts["guessing"]))
    target("tree size", parts["model", "rows"])
    target("the draft's passes", parts["draft", "calls"])
    target("their tokens", parts["draft", "rows"])
    target("tokens a pass, simulated", len(flat(steps)) / len(steps))
    target("step over a plain pass beside the draft", step_s / plain_s)
    target("step over one scaled to no draft in VRAM", step_s / plain_s * with_draft / alone, at_most=1.2)
    engine.sequence.truncate(len(PROMPT))
    for size in (64, 128, 256, 384, 512):
        target(f"a pass of {size} tokens, ms", 1000 * pass_s(engine.sequence, size, 2))
