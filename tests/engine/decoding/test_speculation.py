import math
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.errors import InputError
from ntbench.engine.decoding.generate import generate
from ntbench.engine.decoding.sampler import Candidates, sample, scores
from ntbench.engine.decoding.speculative import speculation as speculation_module
from ntbench.engine.decoding.speculative.costs import LearntCost
from ntbench.engine.decoding.speculative.drafts import LookupDraft, ModelDraft, SequenceDraft
from ntbench.engine.decoding.speculative.speculation import Speculation
from ntbench.engine.decoding.speculative.tree import Node
from ntbench.engine.llm import LLM, open_draft
from ntbench.engine.models import open_model
from ntbench.engine.planning.batches import PassCost
from ntbench.engine.settings import GREEDY, Sampling, Settings
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests.engine.decoding.fakes import VOCABULARY, TableModel, flat, table_sequence
from tests.models import tiny_model

PROMPT = [1, 2, 3]
CPU = Settings(backend="cpu", threads=1, context=256)
CHEAP = PassCost.flat(32, 0.01)


def with_costs(draft, verifying, drafting):
    return Speculation(draft, LearntCost(verifying, fixed=True), LearntCost(drafting, fixed=True))


def speculate(draft, size):
    return with_costs(draft, PassCost.flat(size, 1.0), CHEAP)


def blurred(blur=0.7, **sizes):
    return ModelDraft(table_sequence(blur=blur, **sizes), VOCABULARY)


@given(
    kind=st.sampled_from(["model", "self", "lookup"]),
    size=st.integers(2, 40),
    count=st.integers(1, 40),
    spare=st.integers(0, 40),
    batch=st.integers(1, 40),
    stop=st.sets(st.integers(0, VOCABULARY - 1), max_size=1),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0, 1.5]),
        top_p=st.sampled_from([0.9, 1]),
        repeat_penalty=st.sampled_from([1, 1.4]),
        seed=st.integers(0, 99),
    ),
)
def test_no_draft_tree_or_shortage_of_room_changes_the_tokens(
    kind, size, count, spare, batch, stop, sampling
):
    sizes = {"context": len(PROMPT) + count + spare, "batch": batch}
    model = table_sequence(**sizes)
    draft = {"model": blurred(**sizes), "self": SequenceDraft(model, ()), "lookup": LookupDraft()}[kind]
    tokens = flat(generate(model, PROMPT, count, sampling, stop, speculate(draft, size)))
    assert tokens == flat(generate(table_sequence(), PROMPT, count, sampling, stop))
    assert model.tokens == model.transformer.cache[: len(model.tokens)] == (PROMPT + tokens)[:-1]


def chance_of(tokens, sampling):
    """By the textbook's rules, with none of the sampler's code."""
    history, chance = list(PROMPT), 1.0
    for token in tokens:
        logits = TableModel().logits(history).astype(float)
        for seen in set(history):
            logits[seen] *= sampling.repeat_penalty ** (-1 if logits[seen] > 0 else 1)
        weights = np.exp(logits / sampling.temperature)
        chance *= weights[token] / weights.sum()
        history.append(token)
    return chance


def deviation_from_the_distribution(draws=2000, length=3):
    """Pearson's chi-squared over whole continuations, in standard deviations from its mean."""
    sampling, model = Sampling(1.3, repeat_penalty=1.5), table_sequence()
    speculation = speculate(blurred(), 4)
    texts = [
        list(generate(model, PROMPT, length + 1, replace(sampling, seed=seed), (), speculation))
        for seed in range(draws)
    ]
    assert sum(map(len, texts)) < 0.7 * draws * (length + 1), "too few guesses were accepted to tell"
    seen = Counter(tuple(flat(passes)[:length]) for passes in texts)
    expected = {text: draws * chance_of(text, sampling) for text in product(range(VOCABULARY), repeat=length)}
    cells = [(seen[text], count) for text, count in expected.items() if count >= 5]
    cells.append(tuple(draws - np.sum(cells, axis=0)))
    freedom = len(cells) - 1
    return (sum((got - count) ** 2 / count for got, count in cells) - freedom) / math.sqrt(2 * freedom)


@pytest.mark.slow
def test_sampling_with_a_draft_keeps_the_distribution():
    deviation = deviation_from_the_distribution()
    print(f"chi-squared is {deviation:.1f} standard deviations from its mean")
    assert deviation < 3


@pytest.mark.slow
def test_the_distribution_test_catches_a_lenient_acceptance_rule(monkeypatch):
    def lenient(tree, logits, certain, sampling):
        """Takes the first guess whenever the model finds it plausible."""
        row = 0
        while children := [at for at, node in enumerate(tree) if node.ancestors[-1:] == (tree[row],)]:
            if logits[row][tree[children[0]].token] < logits[row].max() - 2:
                break
            row = children[0]
        return tree[row], sample(logits[row], tree[row].history(certain), sampling)

    monkeypatch.setattr(speculation_module, "accept", lenient)
    deviation = deviation_from_the_distribution()
    print(f"chi-squared is {deviation:.1f} standard deviations from its mean")
    assert deviation > 6


def tokens_per_pass(speculation, sampling=GREEDY, model=None):
    return 99 / (len(list(generate(model or table_sequence(), PROMPT, 100, sampling, (), speculation))) - 1)


def test_larger_trees_yield_more_even_at_a_high_temperature():
    small, large = (tokens_per_pass(speculate(blurred(), size), Sampling(2.0)) for size in (4, 48))
    assert 2 < small < 0.7 * large


def test_the_tree_fills_the_part_of_a_pass_that_is_free():
    free_up_to_12 = with_costs(blurred(), PassCost((1, 12, 64), (1.0, 1.0, 20.0)), CHEAP)
    never_free = with_costs(blurred(), PassCost((1, 64), (1.0, 64.0)), CHEAP)
    for speculation in (free_up_to_12, never_free):
        tokens_per_pass(speculation, Sampling(1.0))
    assert 10 < free_up_to_12.mean_tree_size <= 12
    assert never_free.mean_tree_size <= 2


def test_a_draft_that_is_sure_and_wrong_is_given_less_work():
    def drafted_tokens(sign):
        guesser = table_sequence()
        guesser.transformer.table *= 10 * sign
        speculation = with_costs(
            ModelDraft(guesser, VOCABULARY), PassCost((1, 64), (1.0, 8.0)), PassCost.flat(32, 0.1)
        )
        tokens_per_pass(speculation)
        return speculation.mean_tree_size

    assert drafted_tokens(-1) < 4 < 8 < drafted_tokens(1)


def test_a_tree_outgrows_the_cheap_passes_in_which_the_cpu_helps_only_with_a_good_draft():
    def tree_size(draft):
        speculation = with_costs(draft, PassCost((1, 2, 3, 64), (0.45, 0.45, 1.0, 1.1)), CHEAP)
        tokens_per_pass(speculation, Sampling(1.0))
        return speculation.mean_tree_size

    assert tree_size(blurred(0.3)) > 32
    assert tree_size(LookupDraft()) < 8


@given(
    seed=st.integers(0, 99),
    tokens=st.sets(st.integers(0, 29), min_size=1),
    history=st.lists(st.integers(0, 29), min_size=1),
)
def test_a_draft_scores_its_few_candidates_as_the_model_scores_them_among_all(seed, tokens, history):
    sampling = Sampling(0.8, repeat_penalty=1.3, seed=seed, frequency_penalty=0.4, logit_bias=((3, 2.0),))
    logits, tokens = np.random.default_rng(seed).normal(size=30).astype(np.float32), np.array(sorted(tokens))
    few = scores(logits[tokens], history, sampling, Candidates(tokens, 30))
    assert few.tolist() == scores(logits, history, sampling)[tokens].tolist()


def test_a_tree_of_512_is_verified_in_one_pass():
    sizes = {"context": 1024, "batch": 512, "vocabulary": 12}
    speculation = speculate(ModelDraft(table_sequence(blur=0.7, **sizes), 12), 512)
    tokens = flat(generate(table_sequence(**sizes), PROMPT, 60, GREEDY, (), speculation))
    assert tokens == flat(generate(table_sequence(**sizes), PROMPT, 60))
    assert speculation.verifying.timings[0][0] == 512


def test_lookup_prefers_the_longest_match_and_guesses_nothing_without_one():
    text = [7, 8, 9, 1, 5, 9, 2, 6, 9, 2, 7, 8, 9]
    (guesses,) = LookupDraft().guess(text, [Node(9)], GREEDY)
    assert [token for token, _ in guesses] == [1, 2]
    assert LookupDraft().guess([1, 2, 3], [Node(3)], GREEDY) == [[]]


@pytest.mark.parametrize("vocabulary", [VOCABULARY - 1, VOCABULARY + 2])
def test_a_draft_may_pad_its_vocabulary_differently(vocabulary):
    sampling = Sampling(2.0, repeat_penalty=1.2)
    speculation = speculate(blurred(vocabulary=vocabulary), 8)
    assert flat(generate(table_sequence(), PROMPT, 60, sampling, (), speculation)) == flat(
        generate(table_sequence(), PROMPT, 60, sampling)
    )


@pytest.mark.parametrize("vocabulary", [11, 12, 14])
@pytest.mark.parametrize(
    "sampling",
    [GREEDY, Sampling(0, repeat_penalty=3), Sampling(0, logit_bias=((7, 2.0),)), Sampling(1.5, seed=3)],
    ids=["greedy", "penalty", "bias", "sampled"],
)
def test_shortlists_change_no_token(sampling, vocabulary):
    def tokens(classes, speculation=None):
        sequence = table_sequence(vocabulary=12, classes=classes)
        sequence.transformer.table[:] = sequence.transformer.table.round()  # so that there are ties
        return flat(generate(sequence, PROMPT, 60, sampling, (), speculation))

    draft = ModelDraft(table_sequence(blur=0.7, vocabulary=vocabulary, classes=5), 12)
    assert tokens(None) == tokens(5) == tokens(5, speculate(draft, 16))


def test_a_draft_that_gives_nan_only_stops_guessing():
    draft = blurred()
    draft.sequence.transformer.table[:] = np.nan
    assert tokens_per_pass(speculate(draft, 8)) == 1


@pytest.mark.parametrize(("choice", "tree_size"), [("self", 5), ("lookup", None), ("model", 12)])
def test_a_streamed_real_model_gives_its_own_tokens_in_fewer_passes(real, choice, tree_size):
    choice = real.paths[0] if choice == "model" else choice
    prompt_ids = Tokenizer(real).encode("one two three four, one two three four, one two")
    with LLM(real, replace(CPU, resident_share=0.9, draft=choice, tree_size=tree_size)) as llm:
        passes = list(llm.passes(prompt_ids, 12))
        llm.engine.sequence.truncate(0)
        assert flat(passes) == flat(generate(llm.engine.sequence, prompt_ids, 12))
    assert len(passes) < 12


def test_a_draft_with_another_vocabulary_is_refused(real, tiny):
    with pytest.raises(InputError, match=r"tiny\.gguf has another vocabulary"):
        open_draft(real, tiny.paths[0])


def test_a_model_with_no_resident_layer_cannot_draft_for_itself(tmp_path):
    model = open_model(tiny_model(tmp_path / "tiny.gguf"))
    with pytest.raises(InputError, match="resident"):
        LLM(model, replace(CPU, resident_share=0, draft="self"))


@pytest.mark.parametrize(
    ("prompt", "count", "cause"), [([], 1, "empty"), ([1], 0, "0 tokens"), ([1] * 250, 7, "context of 256")]
)
def test_an_impossible_request_is_refused(prompt, count, cause):
    with pytest.raises(InputError, match=cause):
        next(generate(table_sequence(), prompt, count))
