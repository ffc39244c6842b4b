"""The frame of a chart with a bar on each row: names beside the bars, or above them on a phone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ntbench.reports.charts.canvas import LEADING, NORMAL, SMALL, Canvas, mark_scale
from ntbench.reports.charts.lettering import width_of, wrap
from ntbench.reports.charts.theme import Fill, colour
from ntbench.reports.wording import short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BAR = 16
MOST_ROWS = 48
_NAME_COLUMN = 320
_GAP = 12


@dataclass(frozen=True)
class Row:
    name: str
    detail: str = ""
    value: str = ""
    remark: str = ""
    bold: bool = False


@dataclass(frozen=True)
class Rows:
    axes: "Axes"
    centres: list[float]  # of each row's bar, on the axes' vertical scale of pixels
    most_ticks: int

    def bar(self, row: int, start: float, end: float, fill: Fill, height: float = BAR) -> None:
        from matplotlib.patches import Rectangle

        corner = start, self.centres[row] - height / 2
        self.axes.add_artist(Rectangle(corner, end - start, height, **fill.style))

    def scale_for(self, speeds: Sequence[float], logarithmic: bool) -> float:
        """Set the horizontal scale, and return its left end."""
        low = min(speeds) / 1.6 if logarithmic else 0
        if logarithmic:
            self.axes.set_xscale("log")
        self.axes.set_xlim(low, max(speeds) * (1.15 if logarithmic else 1.03))
        mark_scale(self.axes.xaxis, self.most_ticks)
        return low


def left_out(count: int, shown: int = MOST_ROWS) -> str:
    """For a caption."""
    return f" The chart shows the first {shown} of {count}." if count > shown else ""


def speed_title(logarithmic: bool) -> str:
    return "Tokens per second" + (", logarithmic scale" if logarithmic else "")


def lay_out(canvas: Canvas, rows: Sequence[Row], title: str, bar_height: float = BAR) -> Rows:
    values_width = max(_value_width(row) for row in rows)
    names_width = min(_NAME_COLUMN, max(_name_width(row) for row in rows))
    top, centres = canvas.y, []
    for row in rows:
        width = canvas.width - _value_width(row) if canvas.narrow else names_width - _GAP
        text_height = _write(canvas, row, width)
        if canvas.narrow:
            centre, height = text_height + 2 + bar_height / 2, text_height + bar_height + 20
        else:
            centre = max(text_height, bar_height) / 2
            height = 2 * centre + 12
        centres.append(canvas.y - top + centre)
        canvas.y += height
    height, canvas.y = canvas.y - top, top
    left, right = (9, 16) if canvas.narrow else (names_width, values_width + _GAP)
    axes = canvas.axes(height, left, right, title)
    axes.set_ylim(height - 4, -4)
    axes.yaxis.set_visible(False)
    if canvas.narrow:  # grid lines would cross the names
        axes.tick_params(axis="x", length=4, pad=2)
    else:
        axes.grid(axis="x", color=colour("rule"))
    return Rows(axes, centres, 4 if canvas.narrow else 7)


def _name_width(row: Row) -> float:
    name, detail = (short(text, 100) for text in (row.name, row.detail))
    return 2 * _GAP + max(width_of(name, NORMAL, row.bold), width_of(detail, SMALL))


def _value_width(row: Row) -> float:
    return _GAP / 2 + max(width_of(row.value, NORMAL, bold=True), width_of(row.remark, SMALL))


def _write(canvas: Canvas, row: Row, width: float) -> float:
    """Write a row's text, and return its height."""
    y = canvas.y + (0 if row.name or canvas.narrow else NORMAL * LEADING / 2)
    for line in wrap(row.name, width, NORMAL, row.bold, max_lines=2):
        canvas.text(0, y, line, bold=row.bold)
        y += NORMAL * LEADING
    for line in wrap(row.detail, width, SMALL, max_lines=4):
        canvas.text(0, y, line, SMALL, "muted")
        y += SMALL * LEADING
    values_height = LEADING * (NORMAL + SMALL if row.remark else NORMAL)
    height = max(y - canvas.y, values_height)
    values_top = canvas.y + (0 if canvas.narrow else (height - values_height) / 2)
    if row.value:
        canvas.text(canvas.width, values_top, row.value, bold=True, align="right")
    if row.remark:
        canvas.text(canvas.width, values_top + NORMAL * LEADING, row.remark, SMALL, "muted", align="right")
    return height
