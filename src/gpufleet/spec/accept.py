"""Defines a job's `accept`: the tests that its nodes must pass first."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from gpufleet.spec.fields import Amount, UserModel


class Accept(UserModel):
    scenario: Path | None = None
    """With none, the built-in one."""
    min_ratio: Annotated[Amount, Field(le=1)] = 0.7
    """Of the median node's result, or of the test's `ideal_perf`."""

    @field_validator("scenario")
    @classmethod
    def _beside_the_file(cls, scenario: Path, info: ValidationInfo) -> Path:
        if not isinstance(info.context, Path):
            return scenario
        if not (file := (info.context / scenario.expanduser()).resolve()).is_file():
            raise ValueError(f"{file} is not a file")
        return file


def _spelt_out(value: Any) -> Any:
    if not isinstance(value, str | bool):
        return value
    if (word := str(value).lower()) in ("false", "no", "off"):
        return None
    return {} if word in ("true", "yes", "on") else {"scenario": value}


AcceptField = Annotated[Accept | None, BeforeValidator(_spelt_out)]
