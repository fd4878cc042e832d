"""Draws plots, each as the `src` of an image that needs no other file."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

Series = Sequence[tuple[float, float]]

_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "gpufleet", "font.size": 9}


def curves(
    lines: Mapping[str, Series],
    *,
    x_label: str,
    y_label: str,
    x_text: Callable[[float], str],
    ideal: Series = (),
    logarithmic: bool = False,
) -> str:
    """Plots lines over an x axis that goes by powers of two, and returns the image's `src`.

    Labels are the caller's own words, never a user's.
    """
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.4, 3.1))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.96)
        axes = figure.subplots()
        for label, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        if ideal:
            style = "--" if len(ideal) > 1 else "x"
            axes.plot(*zip(*ideal, strict=True), style, color="#566074", label="ideal")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: x_text(value))
        if logarithmic:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
        return _as_source(figure)


class Range(NamedTuple):
    x: float
    y: float
    low: float
    high: float


def ranges_by_hour(lines: Mapping[str, Sequence[Range]], *, y_label: str) -> str:
    """Plots points with whiskers, side by side within each hour, and returns the image's `src`.

    Labels are never a user's words.
    """
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.4, 3.1))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.9)
        axes = figure.subplots()
        for index, (label, points) in enumerate(lines.items()):
            hours = [point.x + (index + 1) / (len(lines) + 1) for point in points]
            drawn = axes.plot(hours, [p.y for p in points], "o", markersize=3, label=label)
            lows, highs = [p.low for p in points], [p.high for p in points]
            axes.vlines(hours, lows, highs, color=drawn[0].get_color(), alpha=0.5)
        axes.set(xlabel="hour of day (UTC)", ylabel=y_label, xlim=(0, 24), xticks=range(0, 25, 3))
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, ncols=len(lines), loc="lower left", bbox_to_anchor=(0, 1))
        return _as_source(figure)


def _as_source(figure: Figure) -> str:
    drawn = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of the limits that a single point gives
        figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}"
