"""The placement map: a column for each layer, filled by the tiers that hold its bytes."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ntbench.reports.charts.canvas import Canvas
from ntbench.reports.charts.rows import Row, lay_out
from ntbench.reports.charts.shapes import add_boxes
from ntbench.reports.charts.theme import Fill
from ntbench.reports.result import TierBytes
from ntbench.reports.wording import short

_FILLS = {
    "vram": Fill("VRAM", "navy"),
    "ram": Fill("RAM", "sky"),
    "cpu": Fill("RAM, computed on the CPU", "teal"),
    "drive": Fill("Drive", "amber", "\\\\\\"),
    "skipped": Fill("Skipped", "grey", "xxx", hollow=True),
}
_STRIP = 26
RUN_OF_LAYERS = re.compile(r"^([0-9]{1,4})-([0-9]{1,4})$")


def draw_placements(maps: Sequence[tuple[Row, Sequence[TierBytes]]], canvas: Canvas) -> None:
    rows_of_layers = [layers for _row, layers in maps]
    used = [tier for tier in _FILLS if any(getattr(one, tier) for row in rows_of_layers for one in row)]
    canvas.legend(_FILLS[tier] for tier in used)
    rows = lay_out(canvas, [row for row, _layers in maps], "Layers, in the order of a pass", _STRIP)
    longest = max(rows_of_layers, key=lambda layers: _edges(layers)[-1])
    gap = 0.0 if len(longest) > (40 if canvas.narrow else 100) else 0.07
    boxes: dict[str, list[tuple[float, float, float, float]]] = {tier: [] for tier in used}
    for layers, centre in zip(rows_of_layers, rows.centres, strict=True):
        for (left, right), layer in zip(pairwise(_edges(layers)), layers, strict=True):
            sizes = {tier: size for tier in used if (size := getattr(layer, tier))}
            bottom = centre + _STRIP / 2
            for tier, size in sizes.items():
                top = bottom - _STRIP * size / sum(sizes.values())
                boxes[tier].append((left + gap, right - gap, top, bottom))
                bottom = top
    for tier in used:
        add_boxes(rows.axes, boxes[tier], _FILLS[tier])
    step = 10 * -(-len(longest) // 10 // rows.most_ticks) or 2
    columns = range(0, len(longest), step)
    edges = _edges(longest)
    names = [short(RUN_OF_LAYERS.sub(r"\1", longest[at].name), 6) for at in columns]
    rows.axes.set_xlim(0, edges[-1])
    rows.axes.set_xticks([edges[at] + 0.5 for at in columns], names)
    rows.axes.grid(visible=False)


def _edges(layers: Sequence[TierBytes]) -> list[int]:
    """Where each column starts, and where the last one ends. A run of layers is as wide as they would be."""
    runs = (RUN_OF_LAYERS.match(layer.name) for layer in layers)
    return [0, *accumulate(max(1, int(run[2]) - int(run[1]) + 1) if run else 1 for run in runs)]
