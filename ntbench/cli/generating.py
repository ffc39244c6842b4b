"""What `run` and `chat` share: their options, starting the engine, and printing a text as it comes."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from random import randrange
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ntbench.common.errors import InputError
from ntbench.common.sizes import MIB
from ntbench.common.text import read_text

if TYPE_CHECKING:
    from ntbench.engine.assembly import Engine
    from ntbench.engine.decoding.speculative.speculation import Speculation
    from ntbench.engine.evaluation.quality import Quality
    from ntbench.engine.layer_skip.skip import Skip
    from ntbench.engine.models.model import Model, Sublayer
    from ntbench.engine.settings import Settings
    from ntbench.engine.tokenizer.tokenizer import Tokenizer

TEXT_LIMIT_BYTES = 4 * MIB
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class MethodChoice(StrEnum):
    COSINE = "cosine"
    DAMAGE = "damage"


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


Temperature = Annotated[float, _option("T", "0 always takes the likeliest token.")]
TopK = Annotated[int, _option("K", "Sample from the K likeliest tokens; 0 is no limit.")]
TopP = Annotated[float, _option("P", "Sample from the likeliest tokens that add up to P.")]
MinP = Annotated[float, _option("P", "Drop tokens less than P times as likely as the likeliest.")]
RepeatPenalty = Annotated[float, _option("X", "Above 1, discourages the last 64 tokens.")]
Seed = Annotated[int | None, _option("N", "Repeats a sampled text. Default: a random one.")]
Fraction = Annotated[float | None, _option("FRACTION", "Skip this share of the layers' bytes. Lossy.")]
Threshold = Annotated[
    float | None, _option("COSINE", "Skip each layer whose output is this similar to its input. Lossy.")
]
Method = Annotated[
    MethodChoice | None,
    typer.Option(
        case_sensitive=False, help="How --skip chooses; damage searches for longer. Default: cosine."
    ),
]
Calibration = Annotated[
    Path | None, _option("FILE", "Choose what to skip on this text, not the built-in one.")
]
Draft = Annotated[str | None, _option("MODEL|self|lookup", "Guess tokens ahead, and verify them. Lossless.")]
TreeSize = Annotated[
    int | None,
    _option("TOKENS", "The tokens that a pass verifies. Default: from the measured cost of a pass."),
]


def seed_or_random(seed: int | None) -> int:
    return randrange(2**31) if seed is None else seed


def skip_request(
    fraction: float | None, threshold: float | None, method: MethodChoice | None, calibration: Path | None
) -> "Skip | None":
    from ntbench.engine.layer_skip.skip import Skip

    if fraction is None and threshold is None:
        if method or calibration:
            option = "--skip-method" if method else "--calibration"
            raise InputError(f"{option} has no effect without a skip.", "Add --skip FRACTION.")
        return None
    text = read_text(calibration, "calibration text", TEXT_LIMIT_BYTES) if calibration else None
    return Skip(fraction, threshold, "damage" if method == MethodChoice.DAMAGE else "cosine", text)


@dataclass(frozen=True)
class Started:
    engine: "Engine"
    speculation: "Speculation | None"
    quality: "Quality | None"  # what a skip leaves


@contextmanager
def start(
    model: "Model", settings: "Settings", skip: "Skip | None", draft: str | None, tree_size: int | None
) -> Iterator[Started]:
    from ntbench.cli import terminal
    from ntbench.engine.assembly import open_engine
    from ntbench.engine.decoding.speculative.speculation import (
        check_tree_size,
        open_draft,
        prepare_speculation,
    )
    from ntbench.engine.layer_skip.skip import choose_and_price

    if tree_size is not None and draft is None:
        raise InputError("--tree-size has no effect without a draft.", "Add --draft MODEL, self or lookup.")
    check_tree_size(tree_size)
    draft_model = open_draft(model, draft)
    quality = None
    if skip:
        with terminal.progress_bars() as progress:
            skipped, quality = choose_and_price(model, settings, skip, progress)
        settings = replace(settings, skipped=skipped)
        terminal.note(_describe_skip(model, skipped, quality))
    with ExitStack() as stack:
        with terminal.progress_bars() as progress:
            engine = stack.enter_context(open_engine(model, settings, draft_model, progress=progress))
            speculation = prepare_speculation(engine, draft, tree_size, progress)
        for remark in _idle_options(engine, draft):
            terminal.note(remark)
        yield Started(engine, speculation, quality)


def _idle_options(engine: "Engine", draft: str | None) -> Iterator[str]:
    """So that nobody credits a speed to an option that did nothing."""
    plan, settings = engine.plan, engine.settings
    if settings.source != "direct" and not plan.tier_bytes("drive"):
        yield f"No weight is read from the drive, so --source {settings.source} has no effect. See --ram."
    if settings.offload != "stream" and not plan.tier_bytes("cpu"):
        yield f"There is no RAM tier beside a GPU, so --offload {settings.offload} has no effect."
    if draft == "self" and plan.resident_sublayers == plan.sublayers:
        yield "Every layer is resident, so --draft self costs as much as the model and gains nothing."


def _describe_skip(model: "Model", skipped: "frozenset[Sublayer]", quality: "Quality | None") -> str:
    from ntbench.engine.layer_skip.skip import skipped_share

    if not skipped:
        return f"Nothing is skipped: none of the {len(model.layers)} layers fits the fraction or threshold."
    attention, ffn = (
        {sublayer.layer for sublayer in skipped if sublayer.kind == kind} for kind in ("attention", "ffn")
    )
    groups = {"layers": attention & ffn, "attention in": attention - ffn, "feed-forward in": ffn - attention}
    parts = [f"{name} {', '.join(map(str, sorted(layers)))}" for name, layers in groups.items() if layers]
    price = "not meaningful for a synthetic model"
    if quality:
        price = (
            f"KL {quality.kl:.2f} ± {quality.kl_error:.2f} from the full model and top-1 agreement "
            f"{quality.top1:.0%} ± {quality.top1_error:.0%}, on {quality.tokens} held-out tokens"
        )
    share = skipped_share(model, skipped)
    return f"Skipping {share:.1%} of the layers' bytes: {'; '.join(parts)}.\nQuality: {price}."


@dataclass
class Tally:
    """Tokens, and the time that they took. The pass that reads the prompt is no part of decoding."""

    token_ids: list[int] = field(default_factory=list)
    pass_s: list[float] = field(default_factory=list)

    def count(self, passes: Iterable[list[int]]) -> Iterator[list[int]]:
        started = time.perf_counter()
        for new in passes:
            self.pass_s.append(time.perf_counter() - started)
            self.token_ids += new
            yield new
            started = time.perf_counter()

    @property
    def decode_tokens_per_s(self) -> float | None:
        return (len(self.token_ids) - 1) / sum(self.pass_s[1:]) if self.pass_s[1:] else None

    @property
    def tokens_per_pass(self) -> float:
        return (len(self.token_ids) - 1) / len(self.pass_s[1:]) if self.pass_s[1:] else 1.0

    def summary(self, speculation: "Speculation | None") -> str:
        parts = [f"first token after {self.pass_s[0]:.2f} s"]
        if self.decode_tokens_per_s:
            parts.append(f"{len(self.token_ids) - 1} more at {self.decode_tokens_per_s:.3g} tok/s")
            if speculation:
                parts.append(
                    f"{self.tokens_per_pass:.1f} a pass from trees of {speculation.mean_tree_size:.0f}"
                )
        return f"[{', '.join(parts)}]"


def print_text(tokenizer: "Tokenizer", passes: Iterable[list[int]]) -> None:
    from ntbench.engine.tokenizer.tokenizer import TextStream

    stream = TextStream(tokenizer)
    for new in passes:
        _write(stream.push(new))
    _write(stream.finish() + "\n")


def _write(text: str) -> None:
    if sys.stdout.isatty():  # a model's text must not steer the terminal
        text = _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
    sys.stdout.flush()
