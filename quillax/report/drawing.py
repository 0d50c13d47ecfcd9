"""Figures as SVG, PDF or PNG."""

import io
import re
import warnings
from typing import Any

from quillax.errors import missing_extra
from quillax.report.figures import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart, less their faint yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES, MARKERS = ("-", "--", ":"), "os^Dv<>"
MAX_LEGEND = len(COLOURS) * len(DASHES)

_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser has fonts for any script.
    "svg.hashsalt": "quillax",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def drawn(figure: Figure, format: str) -> bytes:
    try:
        import matplotlib.figure
        import matplotlib.ticker
        from matplotlib.axis import Axis
    except ImportError:
        raise missing_extra("A report", "report") from None

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        if format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = matplotlib.figure.Figure(figsize=(6.4, 4))
        axes = canvas.add_subplot(title=figure.title, xlabel=figure.x_label, ylabel=figure.y_label)
        axes.set(xscale="log", yscale="log" if figure.log_y else "linear")
        axes.grid(alpha=0.25)
        log_axes: list[tuple[Axis, tuple[int, ...]]] = [(axes.xaxis, (1, 3))]
        if figure.log_y:
            log_axes.append((axes.yaxis, (1, 2, 3, 5)))
        for axis, multiples in log_axes:
            ticks_per_decade = multiples if _is_narrow(figure) else (1,)
            axis.set_major_locator(matplotlib.ticker.LogLocator(subs=ticks_per_decade))
            axis.set_major_formatter(_tick_label)
            axis.set_minor_formatter(matplotlib.ticker.NullFormatter())
        handles = _plot(axes, figure)
        if len(handles) <= MAX_LEGEND:
            place: Any = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
            axes.legend(handles.values(), handles, fontsize="small", frameon=False, **place)
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(format)
        out = io.BytesIO()
        canvas.savefig(out, format=format, dpi=200, bbox_inches="tight", metadata=undated)
    return out.getvalue()


def _tick_label(value: float, _position: float) -> str:
    """As in 2500 and 3e6."""
    digits = 4 if value < 1e4 else 3
    return re.sub(r"e\+0?", "e", f"{value:.{digits}g}")


def _is_narrow(figure: Figure) -> bool:
    """Whether the x axis spans less than four decades."""
    lowest = min(min(series.x) for series in figure.series)
    highest = max(max(series.x) for series in figure.series)
    return highest < 1e4 * lowest


def _plot(axes: Any, figure: Figure) -> dict[str, Any]:
    """Draw each series, and return a legend handle for each label."""
    handles: dict[str, Any] = {}
    numbers = {label: n for n, label in enumerate(dict.fromkeys(s.label for s in figure.series))}
    for series in figure.series:
        cycle, colour = divmod(numbers[series.label], len(COLOURS))
        style = {"color": COLOURS[colour]}
        if series.kind == "band":
            axes.fill_between(series.x, series.y, series.y_high, alpha=0.2, linewidth=0, **style)
            continue
        shape = {
            "line": {"linestyle": DASHES[cycle % len(DASHES)], "linewidth": 1.3},
            "points": {
                "linestyle": "",
                "marker": MARKERS[(colour + cycle) % len(MARKERS)],
                "markersize": 4,
            },
            "minimum": {"linestyle": "", "marker": "*", "markersize": 12, "fillstyle": "none"},
        }[series.kind]
        (mark,) = axes.plot(series.x, series.y, **style, **shape)
        handles.setdefault("".join(c if c.isprintable() else " " for c in series.label), mark)
    return handles
