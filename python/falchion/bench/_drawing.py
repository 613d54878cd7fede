"""How a chart looks."""

import io
import math
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure

from falchion.bench._charts import Chart

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # names come from the user's files
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.markersize": 4,
    "xtick.minor.bottom": False,
    "savefig.dpi": 130,
}
_MARKERS = "os^Dv"  # lines often coincide


def draw(chart: Chart) -> bytes:
    """A PNG file."""
    with style.context(["default", _STYLE]):
        figure = Figure((6.4, 3.9), layout="constrained")
        axes = figure.subplots()
        for index, line in enumerate(chart.lines):
            look = _MARKERS[index % len(_MARKERS)] + ("--" if line.is_rival else "-")
            axes.plot(list(line.points), list(line.points.values()), look, label=line.label)
        axes.axhline(1, color="0.35", linewidth=0.8, zorder=1.9, label=chart.baseline)
        axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label, xscale="log")
        ticks = _ticks([size for line in chart.lines for size in line.points])
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_ylim(0, 1.1 * max(1, *(speed for line in chart.lines for speed in line.points.values())))
        figure.legend(loc="outside lower center", ncols=3)
        figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()


def _ticks(sizes: list[int]) -> list[int]:
    """At most nine powers of two."""
    first, last = math.floor(math.log2(min(sizes))), math.ceil(math.log2(max(sizes)))
    return [1 << power for power in range(first, last + 1, (last - first) // 9 + 1)]
