"""Reads the file in which a team says what a change may do."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from gpufleet.spec.document import read_document
from gpufleet.spec.fields import Amount, Count, Many, PlaceName, UserModel, not_empty, one_of
from gpufleet.spec.terms import parse_gpu
from gpufleet.spec.validation import validate

RULES_FILE = "gpufleet-rules.yaml"

Severity = Literal["error", "warning"]
_Setting = Literal["error", "warning", "off"]

DEFAULT_SEVERITY: dict[str, Severity] = {
    "cost-ceiling": "error",
    "allowed-regions": "error",
    "allowed-gpus": "error",
    "required-tags": "error",
    "open-ports": "error",
    "unencrypted-storage": "error",
    "placement-missing": "warning",
    "placement-stale": "warning",
    "placement-unfit": "error",
    "running-job": "error",
    "shared-storage-loss": "error",
    "checkpoint-store-loss": "error",
    "state-moved": "error",
    "drift": "warning",
    "preview-failed": "error",
}


def _gpu_name(text: str) -> str:
    if ":" in text:
        raise ValueError(f'write "{text}" without a count; max_usd_per_hour bounds the size')
    return parse_gpu(text).name


def _tag(text: str) -> str:
    if not text.strip():
        raise ValueError("has an empty name in it")
    return text.strip()


_Rule = Annotated[str, one_of(tuple(DEFAULT_SEVERITY))]
_Level = Annotated[_Setting, one_of(get_args(_Setting))]
_Port = Annotated[Count, Field(le=65_535)]
_GpuName = Annotated[str, AfterValidator(_gpu_name), BeforeValidator(str)]


class Rules(UserModel):
    max_usd_per_hour: Amount | None = None
    """For a whole fleet, with its disks, addresses and shared files."""
    regions: Annotated[Many[PlaceName], AfterValidator(not_empty)] = ("*",)
    gpus: Many[_GpuName] | None = None
    required_tags: Many[Annotated[str, AfterValidator(_tag)]] = ()
    public_ports: Many[_Port] | None = None
    """Left out, SSH is a warning and any other port an error."""
    severity: dict[_Rule, _Level] = Field(default_factory=dict)


def read_rules(path: Path) -> Rules:
    document = read_document(path)
    rules = validate(document, Rules)
    document.raise_problems()
    assert rules is not None
    return rules
