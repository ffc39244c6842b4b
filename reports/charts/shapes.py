"""Many boxes as one path, which keeps a chart of a thousand of them small and quick."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ntbench.reports.charts.theme import Fill

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Box = tuple[float, float, float, float]  # left, right, top, bottom


def add_boxes(axes: "Axes", boxes: Sequence[Box], fill: Fill) -> None:
    import numpy as np
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    if boxes:
        corners = np.array(boxes)[:, [[0, 2], [1, 2], [1, 3], [0, 3]]]
        axes.add_artist(PathPatch(Path.make_compound_path_from_polys(corners), **fill.style))
