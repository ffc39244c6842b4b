"""What the machine did: one pass in detail, and the sensors over a whole repeat."""

from collections.abc import Callable, Iterator
from functools import partial

from ntbench.common.sizes import GIB, format_size
from ntbench.reports.analysis.study import distinct
from ntbench.reports.charts.canvas import Chart
from ntbench.reports.charts.lines import Line, draw_lines
from ntbench.reports.charts.timeline import busy_shares, draw_timelines, pass_time_s
from ntbench.reports.document import Element, Folded, Gallery, Paragraph, Table, TableCell, joined
from ntbench.reports.result import Cell
from ntbench.reports.sections.subject import ReportData
from ntbench.reports.wording import NOT_AVAILABLE, available, duration, figure, listed, short

# A series of Telemetry: its name, its unit, and the size of that unit.
_SERIES = {
    "drive_bytes_per_s": ("Drive rate", "GB/s", 1e9),
    "cpu_cores_busy": ("CPU load", "cores", 1),
    "gpu_load_percent": ("GPU load", "%", 1),
    "gpu_power_w": ("GPU power", "W", 1),
    "gpu_clock_mhz": ("GPU clock", "MHz", 1),
    "gpu_temperature_c": ("GPU temperature", "°C", 1),
    "vram_used_bytes": ("VRAM in use", "GiB", GIB),
    "drive_temperature_c": ("Drive temperature", "°C", 1),
}
_TOTALS: dict[str, Callable[[Cell], str]] = {
    "CPU time per token": lambda cell: available(cell.cpu_s_per_token, duration),
    "GPU energy per token": lambda cell: available(
        cell.joules_per_token, lambda joules: f"{figure(joules)} J"
    ),
    "Peak RAM": lambda cell: available(cell.peak_rss_bytes, format_size),
    "Peak VRAM": lambda cell: available(cell.peak_vram_bytes, format_size),
    "PCIe link under load": lambda cell: cell.link_under_load or NOT_AVAILABLE,
}


def _name(subject: ReportData, cell: Cell) -> str:
    return joined(short(cell.name), labels=subject.row_labels(cell))


def timelines(subject: ReportData) -> Iterator[Element]:
    candidates = distinct([*subject.featured, *subject.cells])
    cells = [cell for cell in candidates if pass_time_s(cell.timeline) > 1e-9 and busy_shares(cell.timeline)][
        :3
    ]
    if cells:
        passes = [(_name(subject, cell), cell.timeline) for cell in cells]
        caption = (
            "A lane that is never idle is the bottleneck; lanes that take turns waste time. Each pass has "
            "its own time scale, and was traced apart from the timed repeats."
        )
        title = "Reading, uploading and computing in one pass"
        yield Chart("timeline", title, caption, subject.labels(cells), partial(draw_timelines, passes))


def telemetry(subject: ReportData) -> Iterator[Element]:
    charts, unread = [], []
    for field, (name, unit, _size) in _SERIES.items():
        if lines := list(_lines(subject, field)):
            file_name = name.lower().replace(" ", "-")
            labels = subject.labels(subject.featured)
            charts.append(
                Chart(file_name, f"{name}, {unit}", "", labels, partial(draw_lines, lines), small=True)
            )
        else:
            unread.append(name)
    columns = {name: [write(cell) for cell in subject.cells] for name, write in _TOTALS.items()}
    read = {name: column for name, column in columns.items() if set(column) - {NOT_AVAILABLE}}
    if charts:
        yield Gallery(charts)
    if read:
        rows: list[list[TableCell | str]] = [
            [subject.entry(cell), *values]
            for cell, *values in zip(subject.cells, *read.values(), strict=True)
        ]
        yield Folded("CPU time, energy and memory for every cell", Table(["Cell", *read], rows))
    missing = [*unread, *(name for name in columns if name not in read)]
    missing = [name if name[:2].isupper() else name[0].lower() + name[1:] for name in missing]
    if subject.cells and missing:
        yield Paragraph(f"Not available in this run: {listed(missing, limit=len(missing))}.", "note")


def _lines(subject: ReportData, field: str) -> Iterator[Line]:
    unit_size = _SERIES[field][2]
    for style, cell in enumerate(subject.featured):
        if cell.telemetry and any(value is not None for value in getattr(cell.telemetry, field)):
            values = [
                None if value is None else value / unit_size for value in getattr(cell.telemetry, field)
            ]
            yield Line(_name(subject, cell), style, cell.telemetry.time_s, values)
