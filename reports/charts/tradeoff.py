"""Speed against quality."""

from collections.abc import Sequence
from dataclasses import dataclass

from ntbench.reports.charts.canvas import SMALL, Canvas, mark_scale
from ntbench.reports.charts.lettering import width_of, wrap
from ntbench.reports.charts.rows import speed_title
from ntbench.reports.charts.shapes import Box
from ntbench.reports.charts.theme import colour

_HEIGHT, _LEFT, _RIGHT = 280, 44, 12
_LINE = 15


@dataclass(frozen=True)
class TradeoffPoint:
    name: str
    tokens_per_s: float
    top1: float
    top1_se: float
    lossy: bool = True


def draw_tradeoff(points: Sequence[TradeoffPoint], canvas: Canvas) -> None:
    canvas.paragraph("Same next token as the full model", SMALL, "muted")
    canvas.y += 6
    top, width = canvas.y, canvas.width - _LEFT - _RIGHT
    axes = canvas.axes(_HEIGHT, _LEFT, _RIGHT, speed_title(logarithmic=False))
    fastest = max(point.tokens_per_s for point in points) * 1.12
    lowest = min(0.9, *(point.top1 - point.top1_se for point in points))
    low, high = lowest - (1 - lowest) * 0.15, 1 + (1 - lowest) * 0.15
    axes.set_xlim(0, fastest)
    axes.set_ylim(low, high)
    axes.grid(color=colour("rule"))
    mark_scale(axes.xaxis, 4 if canvas.narrow else 8)
    mark_scale(axes.yaxis, 6, lambda share: f"{share * 100:.3g}%")
    axes.set_yticks([tick for tick in axes.get_yticks() if max(low, 0) <= tick <= 1.0001])
    for point in points:
        ink, marker = (colour("rust"), "D") if point.lossy else (colour("blue"), "o")
        axes.vlines(point.tokens_per_s, point.top1 - point.top1_se, point.top1 + point.top1_se, color=ink)
        axes.plot(point.tokens_per_s, point.top1, marker, ms=9, mfc=ink, mec=colour("paper"))
    spots = [
        (_LEFT + width * point.tokens_per_s / fastest, top + _HEIGHT * (high - point.top1) / (high - low))
        for point in points
    ]
    _name_points(canvas, [point.name for point in points], spots, (_LEFT, canvas.width, top, top + _HEIGHT))


def _name_points(canvas: Canvas, names: list[str], spots: list[tuple[float, float]], frame: Box) -> None:
    """Each name takes the nearest free place, with a line to its point where that is not beside it."""
    taken: list[Box] = [(x - 6, x + 6, y - 6, y + 6) for x, y in spots]
    for name, (x, y) in zip(names, spots, strict=True):
        line = "".join(wrap(name, 190 if canvas.narrow else 300, SMALL, max_lines=1))
        width = width_of(line, SMALL)
        centred = min(max(x - width / 2, frame[0] + 2), frame[1] - width)
        places = [
            (left, left + width, y + lines * _LINE - _LINE / 2, y + lines * _LINE + _LINE / 2)
            for lines in sorted(range(-12, 13), key=abs)
            for left in (x + 10, x - 10 - width, centred)
        ]
        free = (
            box for box in places if _inside(box, frame) and not any(_meet(box, other) for other in taken)
        )
        left, right, top, bottom = box = next(free, places[2])
        taken.append(box)
        # The page's font is narrower than the measured one, so anchor the text on the side of its point.
        if right < x:
            canvas.text(right, top, line, SMALL, align="right")
        elif left > x:
            canvas.text(left, top, line, SMALL)
        else:
            canvas.text((left + right) / 2, top, line, SMALL, align="center")
        if not top - _LINE <= y <= bottom + _LINE:
            end = [min(max(x, left), right), min(max(y, top), bottom)]
            canvas.line([x, end[0]], [y, end[1]], color=colour("grey"), linewidth=0.8, zorder=-1)


def _inside(box: Box, frame: Box) -> bool:
    return frame[0] <= box[0] and box[1] <= frame[1] and frame[2] <= box[2] and box[3] <= frame[3]


def _meet(one: Box, other: Box) -> bool:
    return one[0] < other[1] and other[0] < one[1] and one[2] < other[3] - 0.1 and other[2] < one[3] - 0.1
