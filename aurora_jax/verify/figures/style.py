"""The look that all figures share."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator

INK = "#1f2933"
GREY = "#7b8794"
BLANK = "#d5d9de"
COLOURS = ("#0b62b0", "#d9620b", "#11845b", "#9b3fa8", "#b8900a", "#17a2b8", "#c2325b")
"""For forecasts, in order. A baseline is `GREY`."""

_SETTINGS: dict[Any, Any] = {
    "figure.dpi": 130,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Matplotlib would otherwise measure every tick label again to place a title.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 7),
    "grid.color": "#e4e7eb",
    "grid.linewidth": 0.7,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "text.color": INK,
    "text.parse_math": False,  # Names of files, variables and storms stay text.
    "axes.labelcolor": INK,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def styled(draw: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Draw in this style, and leave the user's own Matplotlib settings alone."""

    @functools.wraps(draw)
    def in_style(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with mpl.rc_context(_SETTINGS):
            return draw(*arguments, **keywords)

    return in_style


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def panels(count: int, columns: int = 3, size: tuple[float, float] = (3.3, 2.5)) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each `size` inches, with room for a legend."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    scale = 1.35 if count <= 2 and size[0] < 4 else 1
    figure = Figure(figsize=(size[0] * columns * scale, size[1] * rows * scale + 0.3))
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.yaxis.get_offset_text().set(ha="right", x=-0.02)  # A power of ten would lie under the title.
    return figure, axes


def laid_out(figure: Figure) -> Figure:
    """The figure with its panels fixed in place, which spares saving it a trial drawing."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    with mpl.rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}):
        figure.set_layout_engine(None)
    return figure


def lead_axis(axes: Axes, hours: np.ndarray) -> None:
    """Label an x axis of lead in hours, with ticks on whole days when there are several, in days past 15."""
    longest = min(float(np.max(hours)), axes.get_xlim()[1])
    days = MultipleLocator(24 * max(math.ceil(longest / 24 / 6), 1))
    axes.xaxis.set_major_locator(days if longest >= 48 else MaxNLocator(6, steps=[1, 2, 3, 6], integer=True))
    if longest > 360:
        axes.xaxis.set_major_formatter(lambda lead, _: f"{lead / 24:g}")
    axes.set_xlabel(f"Lead ({'days' if longest > 360 else 'hours'})")
    axes.grid(True)


def shared_legend(figure: Figure) -> None:
    """One legend above the panels, with each label once."""
    entries = {
        str(line.get_label()): line for axes in figure.axes for line in (*axes.lines, *axes.collections)
    }
    entries = {label: line for label, line in entries.items() if not label.startswith("_")}
    if len(entries) > 1:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=min(len(entries), 4))
