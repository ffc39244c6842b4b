"""One pass, with a row each for reading, uploading and computing."""

from collections.abc import Sequence

from ntbench.reports.charts.canvas import SMALL, Canvas, mark_scale, tick_text
from ntbench.reports.charts.shapes import add_boxes
from ntbench.reports.charts.theme import Fill
from ntbench.reports.result import SpanRecord
from ntbench.reports.wording import duration, percent

_LANES = {"read": Fill("Read", "amber"), "upload": Fill("Upload", "sky"), "compute": Fill("Compute", "navy")}
_LANE_HEIGHT = 22


def pass_time_s(spans: Sequence[SpanRecord]) -> float:
    return max(span.end_s for span in spans) - min(span.start_s for span in spans) if spans else 0


def _busy_stretches(spans: Sequence[SpanRecord], lane: str) -> list[tuple[float, float]]:
    """Reads overlap each other, so a lane's busy time is the union of its spans."""
    stretches: list[tuple[float, float]] = []
    timed = ((span.start_s, span.end_s) for span in spans if span.lane == lane and span.end_s > span.start_s)
    for start, end in sorted(timed):
        if stretches and start <= stretches[-1][1]:
            stretches[-1] = stretches[-1][0], max(end, stretches[-1][1])
        else:
            stretches.append((start, end))
    return stretches


def busy_shares(spans: Sequence[SpanRecord]) -> dict[str, float]:
    lanes = {lane: _busy_stretches(spans, lane) for lane in _LANES}
    total_s = pass_time_s(spans)
    return {lane: sum(end - start for start, end in busy) / total_s for lane, busy in lanes.items() if busy}


def draw_timelines(passes: Sequence[tuple[str, Sequence[SpanRecord]]], canvas: Canvas) -> None:
    for index, (name, spans) in enumerate(passes):
        canvas.y += 14 if index else 0
        canvas.paragraph(f"{name}: {duration(pass_time_s(spans))}", bold=True)
        canvas.y += 6
        _draw_pass(spans, canvas)


def _draw_pass(spans: Sequence[SpanRecord], canvas: Canvas) -> None:
    began_s, total_s, shares = min(span.start_s for span in spans), pass_time_s(spans), busy_shares(spans)
    top = canvas.y
    axes = canvas.axes(len(shares) * _LANE_HEIGHT, left=62, right=40 if canvas.narrow else 76)
    axes.set_xlim(0, total_s)
    axes.set_ylim(len(shares), 0)
    axes.yaxis.set_visible(False)
    axes.tick_params(axis="x", length=4, pad=2)
    scale, unit = (1, "s") if total_s >= 1 else (1000, "ms")
    mark_scale(axes.xaxis, 3 if canvas.narrow else 8, lambda value: f"{tick_text(value * scale)} {unit}")
    for row, (lane, share) in enumerate(shares.items()):
        text_top = top + row * _LANE_HEIGHT + 1
        canvas.text(0, text_top, _LANES[lane].meaning, SMALL, "muted")
        canvas.text(
            canvas.width, text_top, percent(share) + ("" if canvas.narrow else " busy"), SMALL, align="right"
        )
        shown = _coarsened(_busy_stretches(spans, lane), total_s / canvas.width)
        add_boxes(axes, [(0, total_s, row + 0.05, row + 0.8)], Fill("", "panel"))
        add_boxes(axes, [(a - began_s, b - began_s, row + 0.05, row + 0.8) for a, b in shown], _LANES[lane])


def _coarsened(stretches: list[tuple[float, float]], pixel_s: float) -> list[tuple[float, float]]:
    """Join the stretches that start within two pixels, keeping their total length."""
    joined: list[tuple[float, float]] = []
    for start, end in stretches:
        if joined and start - joined[-1][0] < 2 * pixel_s:
            joined[-1] = joined[-1][0], joined[-1][1] + end - start
        else:
            joined.append((start, end))
    return joined
