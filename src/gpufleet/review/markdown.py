"""Renders a report as a pull request comment. Every string in it is untrusted, and stays text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from gpufleet.market.rates import HOURS_PER_MONTH
from gpufleet.progress import counted
from gpufleet.review.report import Finding, Report, StackReport

_MODES = {
    "live": "against its live state",
    "declared": "without credentials, against what the base declares",
    "files": "from its files alone, without Pulumi",
}
_LONGEST_TEXT = 2000
_CUT = "\n\n*Cut to fit. The job's summary, or `gpufleet preview`, has the rest.*\n"


def render(report: Report, max_bytes: int | None = None) -> str:
    """Returns a report as Markdown. To fit, it drops resource lists first, and findings last."""
    for detailed in (True, False):
        whole = "\n".join(_lines(report, detailed))
        if max_bytes is None or len(whole.encode()) + len(_CUT) <= max_bytes:
            return whole + ("\n" if detailed else _CUT)
    assert max_bytes
    return whole.encode()[: max_bytes - len(_CUT)].rpartition(b"\n")[0].decode() + _CUT


def text(value: str) -> str:
    """Escapes and shortens a string, so that no markup, link, mention or line break comes of it."""
    plain = "".join(c if c.isprintable() else " " for c in " ".join(value.split()))
    if len(plain) > _LONGEST_TEXT:  # a traceback says most at its end
        plain = f"{plain[: _LONGEST_TEXT // 4]} ... {plain[-_LONGEST_TEXT * 3 // 4 :]}"
    plain = plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    plain = re.sub(r"[@#]|:(?=//)|(?<=www)\.", "\\g<0>\u200b", plain, flags=re.I)
    markup = r"[\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_])|\$(?!\d)"
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", plain)


def code(value: str) -> str:
    is_plain = re.fullmatch(r'[\w./:"\[\]-]{1,200}', value) and "](" not in value
    return f"`{value}`" if is_plain else f"<code>{text(value)}</code>"


def _lines(report: Report, detailed: bool) -> Iterator[str]:
    errors = len(report.errors())
    warnings = len(report.all_findings()) - errors
    verdict = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}"
    yield from (f"## gpufleet preview: {verdict}", "")
    if report.stacks:
        yield "| Fleet | Nodes per hour, before | After | Difference per month | Resources |"
        yield "|---|--:|--:|--:|---|"
        yield from map(_summary_row, report.stacks)
    else:
        yield "This change affects no fleet."
    every = [("", finding) for finding in report.findings]
    every += [(f"{code(s.name)}, ", finding) for s in report.stacks for finding in s.findings]
    if every:
        yield ""
    for where, finding in sorted(every, key=lambda pair: pair[1].severity != "error"):
        yield _finding(where, finding)
    for stack in report.stacks:
        yield from _section(stack, detailed)
    yield ""
    yield f"Against {code(report.base[:12])}, at catalog prices; capacity was not checked."


def _summary_row(stack: StackReport) -> str:
    before, after = stack.usd_per_hour_before, stack.usd_per_hour_after
    monthly = None if before is None or after is None else (after - before) * HOURS_PER_MONTH
    counts = Counter(change.operation for change in stack.resources)
    summary = ", ".join(f"{number} to {operation}" for operation, number in counts.items())
    simulated = any(cost and cost.simulated for cost in (stack.cost_before, stack.cost_after))
    return _row(
        code(stack.name) + (" (simulated prices)" if simulated else ""),
        _usd(before),
        _usd(after),
        _usd(monthly, "+", places=2),
        "unknown" if stack.mode == "files" else summary or "no change",
    )


def _finding(where: str, finding: Finding) -> str:
    label = "**Error**" if finding.severity == "error" else "Warning"
    return f"- {label} in {where}{code(finding.rule)}: {text(finding.message)}"


def _section(stack: StackReport, detailed: bool) -> Iterator[str]:
    yield from ("", f"### {code(stack.name)}", "")
    yield f"This {stack.kind}, in {code(stack.file)}, is {stack.change}. " + (
        f"It was previewed {_MODES[stack.mode]}."
    )
    if stack.cost_before or stack.cost_after:
        yield ""
        yield from _costs(stack)
    if stack.cheaper:
        yield ""
        yield (
            f"Cheaper: {text(stack.cheaper.place)}, at {_usd(stack.cheaper.usd_per_hour)} an hour "
            "for the nodes. `gpufleet select` goes there."
        )
    for note in stack.notes:
        yield from ("", f"Note: {text(note)}")
    if detailed and stack.resources:
        yield from ("", f"<details><summary>{counted(len(stack.resources), 'resource')}</summary>")
        yield from ("", "| Step | Resource | Type | Because of |", "|---|---|---|---|")
        for change in stack.resources:
            kind, causes = change.type.rpartition(":")[2], map(code, change.properties)
            yield _row(change.operation, code(change.name), text(kind), ", ".join(causes))
        yield from ("", "</details>")


def _costs(stack: StackReport) -> Iterator[str]:
    sides = (stack.cost_before, stack.cost_after)
    # Without a cost, a side is absent (0) or invalid (unknown).
    otherwise = (stack.usd_per_hour_before, stack.usd_per_hour_after)

    def row(label: str, hourly: Sequence[float | None], hours: int = 1) -> str:
        shown = (v if c else other for v, c, other in zip(hourly, sides, otherwise, strict=True))
        return _row(label, *(_usd(v and v * hours, places=4 if hours == 1 else 2) for v in shown))

    yield from ("| | Before | After |", "|---|--:|--:|")
    yield _row("Fleet", *(text(cost.fleet) if cost else "-" for cost in sides))
    present = [cost for cost in sides if cost]
    for item in dict.fromkeys(name for c in present for name, usd in c.items.items() if usd != 0):
        label = f"{text(item.replace('_', ' ').capitalize())}, per hour"
        yield row(label, [cost.items.get(item) if cost else None for cost in sides])
    totals = [cost.total_usd_per_hour if cost else None for cost in sides]
    yield row("**Total per hour**", totals)
    yield row("**Total per month**", totals, HOURS_PER_MONTH)
    if any(cost.spot for cost in present):
        worst = [cost.on_demand_usd_per_hour if cost else None for cost in sides]
        yield row("Worst case, on demand, per hour", worst)
        yield row("Worst case, on demand, per month", worst, HOURS_PER_MONTH)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _usd(value: float | None, plus: str = "", places: int = 4) -> str:
    if value is None:
        return "unknown"
    sign = "-" if value < 0 else plus if value else ""
    return f"{sign}${abs(value):,.{places if 0 < abs(value) < 1 else 2}f}"
