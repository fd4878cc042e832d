"""Builds the report's tables, and shows them for a terminal or a browser."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from gpufleet.clouds import provider_of
from gpufleet.fleet.probe.figures import PERCENTILES, By, Figures, Group, Tally, percentile
from gpufleet.report.text import table

Rows = list[tuple[str, ...]]
Views = Mapping[By, Mapping[Group, Tally]]

TITLES: Mapping[By, str] = {"cloud": "By cloud", "place": "By zone", "hour": "By hour of day (UTC)"}
LEGEND = "Intervals are at 95%. Times are seconds from the request: median / p90 / p99."
_ERROR_WIDTH = 100
_MOST_PLOTTED = 12


def text(figures: Figures, views: Sequence[By]) -> str:
    sections = _tables(figures, {view: figures.by(view) for view in views}, _ERROR_WIDTH)
    shown = [
        f"{title}\n{table([[h.upper() for h in rows[0]], *rows[1:]])}" for title, rows in sections
    ]
    return "\n\n".join([*shown, LEGEND])


def page(figures: Figures, name: str, remarks: Sequence[str]) -> bytes:
    from gpufleet.report.page import render

    views = {view: figures.by(view) for view in TITLES}
    return render(
        __package__,
        "report.html",
        name=name,
        remarks=remarks,
        legend=LEGEND,
        trials=sum(tally.trials for tally in views["cloud"].values()),
        failures=sum(tally.failures for tally in views["cloud"].values()),
        plots=list(_plots(views["hour"])),
        tables=list(_tables(figures, views, 10 * _ERROR_WIDTH)),
    )


def _tables(figures: Figures, views: Views, error_width: int) -> Iterator[tuple[str, Rows]]:
    for view, groups in views.items():
        rows = [_cells(group, tally) for group, tally in groups.items()]
        yield TITLES[view], [tuple(rows[0]), *(tuple(row.values()) for row in rows)]
    if troubles := figures.troubles():
        errors = [
            (t.cloud, t.failure, str(t.trials), _cut(t.latest, error_width)) for t in troubles
        ]
        yield "Errors", [("Cloud", "Kind", "Trials", "The latest"), *errors]


def _cells(group: Group, tally: Tally) -> dict[str, str]:
    return {
        "Cloud": _cloud(group),
        **({} if group.place is None else {"Place": group.place}),
        **({} if group.hour is None else {"Hour": f"{group.hour:02}"}),
        "Nodes": _nodes(group),
        "Trials": str(tally.trials),
        "Success": f"{tally.success_rate:.1%}",
        "Interval": "{:.1%} to {:.1%}".format(*tally.interval),
        "To running": _times(tally.running_seconds),
        "To SSH": _times(tally.ssh_seconds),
        "Failures": ", ".join(f"{count} {kind}" for kind, count in tally.errors.most_common()),
    }


def _cut(error: str, width: int) -> str:
    return error if len(error) <= width else f"{error[:width]}..."


def _cloud(group: Group) -> str:
    return f"{group.cloud} (simulated)" if provider_of(group.cloud).simulated else group.cloud


def _nodes(group: Group) -> str:
    return f"{group.nodes} x {group.gpu}, {group.market}"


def _times(seconds: Sequence[float]) -> str:
    figures = (f"{percentile(seconds, share):.1f}" for share in PERCENTILES.values())
    return " / ".join(figures) if seconds else "-"


def _plots(hours: Mapping[Group, Tally]) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yields the plots for each kind of node, with the clouds side by side."""
    from gpufleet.report.plots import Range, ranges_by_hour

    def success(tally: Tally) -> Sequence[float]:
        return [100 * share for share in (tally.success_rate, *tally.interval)]

    def launch(tally: Tally) -> Sequence[float]:
        found = (percentile(tally.running_seconds, share) for share in (0.5, 0.1, 0.9))
        return [seconds for seconds in found if seconds is not None]

    def plot(groups: list[Group], read: Callable[[Tally], Sequence[float]], label: str) -> str:
        lines: dict[str, list[Range]] = defaultdict(list)
        for group in groups:
            if values := read(hours[group]):
                lines[_cloud(group)].append(Range(group.hour or 0, *values))
        return ranges_by_hour(lines, y_label=label) if lines else ""

    kinds: dict[str, list[Group]] = defaultdict(list)
    for group in hours:
        kinds[_nodes(group)].append(group)
    measures = {
        "success in %, with its interval": success,
        "seconds to running, p10 to p90": launch,
    }
    for kind, groups in list(kinds.items())[:_MOST_PLOTTED]:
        drawn = [(label, plot(groups, read, label)) for label, read in measures.items()]
        yield kind, [(label, source) for label, source in drawn if source]
