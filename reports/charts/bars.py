"""The charts with one bar to a row: speeds, shares, and the steps of a waterfall."""

from collections.abc import Sequence
from dataclasses import dataclass

from ntbench.reports.charts.canvas import Canvas, mark_scale
from ntbench.reports.charts.rows import BAR, Row, Rows, lay_out, speed_title
from ntbench.reports.charts.theme import Fill, colour
from ntbench.reports.stats import interval

# Past this spread of speeds, the slowest bars would vanish on a linear scale.
_LINEAR_SPREAD = 120


@dataclass(frozen=True)
class Bar:
    row: Row
    fill: Fill
    end: float
    start: float | None = None  # None: from the scale's left end
    samples: Sequence[float] = ()


def _frame(canvas: Canvas, bars: Sequence[Bar], title: str) -> Rows:
    if len({bar.fill.meaning for bar in bars}) > 1:
        canvas.legend(bar.fill for bar in bars)
    return lay_out(canvas, [bar.row for bar in bars], title)


def draw_speeds(bars: Sequence[Bar], canvas: Canvas) -> None:
    """A bar for each median, with its interval and a dot for each sample."""
    speeds = [speed for bar in bars for speed in (bar.end, *bar.samples)]
    logarithmic = max(speeds) > _LINEAR_SPREAD * min(speeds)
    rows = _frame(canvas, bars, speed_title(logarithmic))
    left = rows.scale_for(speeds, logarithmic)
    dots, whiskers = [], []
    for index, (bar, centre) in enumerate(zip(bars, rows.centres, strict=True)):
        # A logarithmic scale has no zero, so a bar's length means nothing there: draw it thin.
        rows.bar(index, left, bar.end, bar.fill, BAR / 3 if logarithmic else BAR)
        for order, sample in enumerate(bar.samples, start=1):
            dots.append((sample, centre + BAR * (order / (len(bar.samples) + 1) - 0.5)))
        if bounds := interval(bar.samples):
            whiskers.append((centre, *bounds))
    if whiskers:
        rows.axes.hlines(*zip(*whiskers, strict=True), color=colour("ink"), linewidth=1.2)
    if dots:
        xs, ys = zip(*dots, strict=True)
        rows.axes.plot(xs, ys, "o", ms=4.6, mew=0.7, mfc=colour("ink"), mec=colour("paper"), clip_on=False)


def draw_shares(bars: Sequence[Bar], canvas: Canvas) -> None:
    rows = _frame(canvas, bars, "Share of the roofline")
    end = min(max(1, *(bar.end for bar in bars)), 1.5)
    rows.axes.set_xlim(0, end)
    mark_scale(rows.axes.xaxis, 5, lambda share: f"{share:.0%}")
    for index, bar in enumerate(bars):
        rows.bar(index, 0, 1, Fill("", "rule"))
        rows.bar(index, 0, min(bar.end, end), bar.fill)


def draw_steps(bars: Sequence[Bar], canvas: Canvas) -> None:
    """On a logarithmic scale equal ratios are equally long, so the steps add up to the total's bar."""
    rows = _frame(canvas, bars, speed_title(logarithmic=True))
    left = rows.scale_for([bar.end for bar in bars], logarithmic=True)
    for index, (bar, centre) in enumerate(zip(bars, rows.centres, strict=True)):
        rows.bar(index, bar.start or left, bar.end, bar.fill)
        if not canvas.narrow and index + 1 < len(bars):
            joint = {"color": colour("muted"), "linewidth": 0.8, "linestyles": "dotted"}
            rows.axes.vlines(bar.end, centre, rows.centres[index + 1], **joint)  # type: ignore[arg-type]
    tops = [centre - BAR / 2 - 2 for centre in rows.centres]
    bottoms = [top + BAR + 4 for top in tops]
    rows.axes.vlines([bar.end for bar in bars], tops, bottoms, color=colour("ink"), linewidth=1.5)
