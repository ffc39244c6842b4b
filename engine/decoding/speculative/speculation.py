"""Speculative decoding: a draft grows a tree of guesses, and the model verifies it in one pass."""

from collections.abc import Sequence
from pathlib import Path

from ntbench.common.errors import InputError
from ntbench.common.progress import Progress, silent
from ntbench.engine.assembly import Engine
from ntbench.engine.backends.base import Floats
from ntbench.engine.decoding.sampler import Sampling, sample
from ntbench.engine.decoding.speculative.costs import PassCost, measure_cost
from ntbench.engine.decoding.speculative.drafts import Draft, LookupDraft, ModelDraft, TransformerDraft
from ntbench.engine.decoding.speculative.growth import Budget, grow
from ntbench.engine.decoding.speculative.tree import Node, run_nodes
from ntbench.engine.models.loader import open_model
from ntbench.engine.models.model import Model
from ntbench.engine.models.transformer import Transformer
from ntbench.engine.tokenizer.tokenizer import vocabulary_difference

MAX_TREE_SIZE = 256
_MAX_DEPTH = 32
_MAX_DRAFT_BATCH = 32
# With a fixed tree size nothing is timed, and a step of the draft counts as this share of a pass.
_NOMINAL_DRAFT_STEP = 0.01
# The draft starts as if this many of its guesses had come true, and each pass fades the record.
_INITIAL_CREDIT = 4.0
_MEMORY = 0.95


class Speculation:
    """A draft, what its trees cost, and how well it has guessed."""

    def __init__(self, draft: Draft, verifying: PassCost, drafting: PassCost) -> None:
        self.draft = draft
        self.verifying = verifying
        self.drafting = drafting
        self._passes = self._verified = 0
        self._promised = self._delivered = _INITIAL_CREDIT

    @property
    def mean_tree_size(self) -> float:
        return self._verified / self._passes if self._passes else 1.0

    def start(self, prompt_ids: Sequence[int], cached: int) -> None:
        self.draft.read_prompt(prompt_ids, cached)
        self._promised = self._delivered = _INITIAL_CREDIT

    def advance(
        self, transformer: Transformer, certain: Sequence[int], most: int, sampling: Sampling
    ) -> list[int]:
        """Up to `most` tokens from one pass. The cache holds all of the text but its last token."""
        length = transformer.length
        size = min(self.verifying.largest, transformer.batch, transformer.context - length)
        trust = min(1.0, self._delivered / self._promised)
        budget = Budget(self.verifying, self.drafting, size, min(most - 1, _MAX_DEPTH), trust)
        try:
            tree = grow(Node(certain[-1]), lambda nodes: self.draft.guess(certain, nodes, sampling), budget)
        finally:
            self.draft.forget_tree()
        last, following = accept(tree, run_nodes(transformer, tree), certain, sampling)
        transformer.keep(length, [length + tree.index(node) for node in last.path])
        self._record(tree, last)
        return [*(node.token for node in last.path[1:]), following]

    def _record(self, tree: Sequence[Node], last: Node) -> None:
        self._passes += 1
        self._verified += len(tree)
        offered = sum(node.confidence for node in tree[1:] if node.ancestors[-1] in last.path)
        if offered:
            self._promised = _MEMORY * self._promised + offered
            self._delivered = _MEMORY * self._delivered + last.depth


def accept(
    tree: Sequence[Node], logits: Floats, certain: Sequence[int], sampling: Sampling
) -> tuple[Node, int]:
    """Follow the model's own choices down the tree. Return the last node reached and the choice after it.

    Each token is chosen just as in plain decoding, so a guess can save a pass but cannot change the text.
    """
    rows = {(node.ancestors[-1], node.token): row for row, node in enumerate(tree) if node.ancestors}
    row = 0
    while True:
        token = sample(logits[row], tree[row].history(certain), sampling)
        if (tree[row], token) not in rows:
            return tree[row], token
        row = rows[tree[row], token]


def spare_context(draft: str | None) -> int:
    """The cache rows that a draft needs beyond the text: for its tree, and for guesses that miss the tree."""
    return 2 * MAX_TREE_SIZE if draft else 0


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


def check_tree_size(tree_size: int | None) -> None:
    if tree_size is not None and not 2 <= tree_size <= MAX_TREE_SIZE:
        raise InputError(f"The tree size cannot be {tree_size}.", f"Give a number from 2 to {MAX_TREE_SIZE}.")


def prepare_speculation(
    engine: Engine, choice: str | Path | None, tree_size: int | None = None, progress: Progress = silent
) -> Speculation | None:
    """Set up the draft. Unless `tree_size` is given this times some passes, and empties the cache."""
    if choice is None:
        return None
    check_tree_size(tree_size)
    draft = _draft(engine, choice)
    if tree_size is not None:
        step = PassCost.flat(_MAX_DRAFT_BATCH, _NOMINAL_DRAFT_STEP)
        return Speculation(draft, PassCost.flat(tree_size, 1.0), step)
    progress("Timing passes", 0, 2)
    verifying = measure_cost(engine.transformer, MAX_TREE_SIZE)
    progress("Timing passes", 1, 2)
    if isinstance(draft, TransformerDraft):
        drafting = measure_cost(draft.transformer, _MAX_DRAFT_BATCH, draft.sublayers)
    else:
        drafting = PassCost.flat(MAX_TREE_SIZE, 0.0)
    progress("Timing passes", 2, 2)
    return Speculation(draft, verifying, drafting)


def _draft(engine: Engine, choice: str | Path) -> Draft:
    if choice == "lookup":
        return LookupDraft()
    if choice == "self":
        if not engine.plan.resident_sublayers:
            raise InputError(
                "The model cannot be its own draft: none of its layers is resident.",
                "Give it more memory, or use --draft lookup.",
            )
        return TransformerDraft(engine.transformer, engine.plan.resident_sublayers)
    if engine.draft is None:
        raise ValueError(f"the engine was opened without the draft {choice}")
    return ModelDraft(engine.draft, engine.model.architecture.vocabulary)
