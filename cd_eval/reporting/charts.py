"""SVG charts whose bytes depend only on the plotted values."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

STYLE = {
    "svg.hashsalt": "changebridge",
    "svg.fonttype": "none",
    "font.size": 11,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# In points. It keeps the error bars of one series from covering those of another.
SERIES_SPACING = 5


class Point(NamedTuple):
    """A value at position `x`, with the bounds of its error bar if it has one."""

    x: float
    value: float
    low: float | None = None
    high: float | None = None


def _compute_error_lengths(points: Sequence[Point]) -> list[list[float]]:
    """Return the lengths of the error bars below and above each point, of shape (2, N)."""
    below = [0 if point.low is None else point.value - point.low for point in points]
    above = [0 if point.high is None else point.high - point.value for point in points]
    return [below, above]


def _serialize_svg(figure: Figure) -> str:
    """Return the `<svg>` element alone, without the XML prolog or any metadata that varies between runs."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + buffer.getvalue().partition("<svg")[2]


@style.context(["default", STYLE])
def render_line_chart(
    series: Mapping[str, Sequence[Point]], x_label: str, y_label: str, *, zero_line: bool = False, log_x: bool = False
) -> str:
    """Render one line with error bars for each named series, as SVG."""
    figure = Figure((5, 3.1 + 0.25 * len(series)), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log" if log_x else "linear", xmargin=0.08)
    for series_index, (name, unsorted_points) in enumerate(series.items()):
        points = sorted(unsorted_points, key=lambda point: point.x)
        x, y = [point.x for point in points], [point.value for point in points]
        offset = SERIES_SPACING * (series_index - (len(series) - 1) / 2)
        transform = offset_copy(axes.transData, figure, offset, units="points")
        container = axes.errorbar(x, y, _compute_error_lengths(points), marker="o", capsize=4, label=name)
        for artist in container.get_children():
            artist.set_transform(transform)
    if zero_line:
        axes.axhline(0, color="gray", linewidth=0.8)
    axes.set(xlabel=x_label, ylabel=y_label)
    ticks = sorted({point.x for points in series.values() for point in points})
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    figure.legend(loc="outside upper center", frameon=False)
    return _serialize_svg(figure)


def render_gain_chart(series: Mapping[str, Sequence[Point]]) -> str:
    """Render the gain in F1 against the ratio R, as SVG."""
    return render_line_chart(series, "R, synthetic pairs for each real one", "Gain in F1", zero_line=True)


@style.context(["default", STYLE])
def render_forest_plot(row_labels: Sequence[str], points: Sequence[Point], value_label: str) -> str:
    """Render one horizontal interval for each point, as SVG. `Point.x` is the row index, from the top."""
    figure = Figure((8, 0.9 + 0.3 * len(points)), layout="constrained")
    axes = figure.subplots()
    row_indices, values = [point.x for point in points], [point.value for point in points]
    axes.errorbar(values, row_indices, xerr=_compute_error_lengths(points), fmt="o", capsize=4)
    axes.axvline(0, color="gray", linewidth=0.8)
    axes.set_yticks(row_indices, row_labels)
    axes.set(xlabel=value_label, ylim=(len(points) - 0.5, -0.5))
    return _serialize_svg(figure)
