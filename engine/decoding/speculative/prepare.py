"""Sets up the draft that the settings name, and times its passes and the model's."""

from ntbench.common.errors import InputError
from ntbench.common.progress import Progress, silent
from ntbench.engine.assembly import Engine
from ntbench.engine.decoding.speculative.costs import PassCost, measure_cost
from ntbench.engine.decoding.speculative.drafts import Draft, LookupDraft, ModelDraft, SequenceDraft
from ntbench.engine.decoding.speculative.governor import Governor
from ntbench.engine.decoding.speculative.speculation import Speculation
from ntbench.engine.settings import MAX_TREE_SIZE

_MAX_DRAFT_BATCH = 32
_MAX_TREE_WITH_EXPERTS = 16  # a larger one needs most of the experts
# With a fixed tree size nothing is timed, and a step of the draft counts as this share of a pass.
_NOMINAL_DRAFT_STEP = 0.01


def prepare_speculation(engine: Engine, progress: Progress = silent) -> Speculation | None:
    if engine.settings.draft is None:
        return None
    draft = _draft(engine)
    if engine.settings.tree_size is not None:
        step = PassCost.flat(_MAX_DRAFT_BATCH, _NOMINAL_DRAFT_STEP)
        return Speculation(draft, PassCost.flat(engine.settings.tree_size, 1.0), step)
    has_experts = engine.plan.experts is not None
    progress("Timing passes", 0, 2)
    verifying = measure_cost(engine.sequence, _MAX_TREE_WITH_EXPERTS if has_experts else MAX_TREE_SIZE)
    progress("Timing passes", 1, 2)
    if isinstance(draft, SequenceDraft):
        drafting = measure_cost(draft.sequence, _MAX_DRAFT_BATCH, draft.sublayers)
    else:
        drafting = PassCost.flat(MAX_TREE_SIZE, 0.0)
    progress("Timing passes", 2, 2)
    return Speculation(draft, verifying, drafting, Governor() if has_experts else None)


def _draft(engine: Engine) -> Draft:
    if engine.draft:
        return ModelDraft(engine.draft, engine.model.config.vocabulary)
    if engine.settings.draft == "lookup":
        return LookupDraft()
    if not engine.plan.resident_sublayers:
        raise InputError(
            "The model cannot be its own draft: none of its layers is resident.",
            "Give it more memory, or use --draft lookup.",
        )
    return SequenceDraft(engine.sequence, engine.plan.resident_sublayers)
