"""Draws a picture of where a job ran, over where there was room."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

Span = tuple[float, float]
"""The hour at which it starts, and its length."""

_COLOURS = {"room": "#dfe4ec", "spot": "#1f77b4", "on-demand": "#d95f02"}
_STYLE = {"svg.fonttype": "none", "font.size": 9, "text.parse_math": False}


def timeline(
    zones: Mapping[str, Mapping[str, Sequence[Span]]],
    probes: Sequence[tuple[str, float]],
    *,
    deadline: float,
    title: str,
    file_format: str,
) -> bytes:
    """Draws a job's way through the zones, and returns the image.

    `zones` holds the spans of each kind: `room`, `spot` and `on-demand`.
    """
    rows = {zone: row for row, zone in enumerate(zones)}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 1.4 + 0.3 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for zone, kinds in zones.items():
            for kind, spans in kinds.items():
                height = 0.8 if kind == "room" else 0.5
                axes.broken_barh(spans, (rows[zone] - height / 2, height), fc=_COLOURS[kind])
        axes.plot([hour for _, hour in probes], [rows[zone] for zone, _ in probes], "k.", ms=4)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set(xlim=(0, deadline), ylim=(len(rows) - 0.5, -0.5), title=title)
        axes.set_xlabel("hours, up to the deadline")
        axes.spines[["top", "right"]].set_visible(False)
        keys = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
        probe = Line2D([], [], color="k", marker=".", linestyle="", label="probe")
        figure.legend(handles=[*keys, probe], loc="outside lower center", ncols=4, frameon=False)
        drawn = io.BytesIO()
        figure.savefig(drawn, format=file_format, dpi=130)
    return drawn.getvalue()
