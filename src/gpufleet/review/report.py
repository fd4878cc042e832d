"""Defines a preview's result and its JSON format, which `comment` reads back as untrusted input."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from gpufleet.review.rules import Severity

Mode = Literal["live", "declared", "files"]
Operation = Literal["delete", "replace", "update", "create"]
INVALID_FILE = "invalid-file"


class _Part(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)


class Finding(_Part):
    rule: str
    severity: Severity
    message: str


class ResourceChange(_Part):
    operation: Operation
    type: str
    name: str
    properties: tuple[str, ...] = ()
    """Those that force a replacement, or that an update changes. Never their values."""


class Cost(_Part):
    """In dollars, for the whole fleet. None is unknown."""

    fleet: str
    """In words: how many of what, and where."""
    simulated: bool = False
    items: dict[str, float | None]
    """By the hour. `nodes` is their number times the catalog's price."""
    total_usd_per_hour: float | None
    total_usd_per_month: float | None
    spot: bool = False
    on_demand_usd_per_hour: float | None = None
    """The total, with the same machines on demand."""


class Cheaper(_Part):
    place: str
    usd_per_hour: float
    """For the nodes."""


class StackReport(_Part):
    name: str
    kind: Literal["stack", "job"]
    file: str
    change: Literal["added", "changed", "deleted"]
    mode: Mode
    in_code: bool = False
    """Its program, and not its file, declares its fleets."""
    usd_per_hour_before: float | None
    usd_per_hour_after: float | None
    cost_before: Cost | None = None
    cost_after: Cost | None = None
    cheaper: Cheaper | None = None
    place: str | None = None
    """Where it was previewed, as zone/machine/gpu/market."""
    resources: tuple[ResourceChange, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """What could not be told, and why."""


class Report(_Part):
    format: Literal[1] = 1
    base: str
    stacks: tuple[StackReport, ...]
    findings: tuple[Finding, ...] = ()
    """About the change as a whole."""

    def all_findings(self) -> list[Finding]:
        return [*self.findings, *(each for stack in self.stacks for each in stack.findings)]

    def errors(self) -> list[Finding]:
        return [finding for finding in self.all_findings() if finding.severity == "error"]
