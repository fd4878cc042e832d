"""Defines the job file's `ray` key."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gpufleet.spec.fields import Text, UserModel, matching, one_of

PROFILES = ("strict", "recommended", "relaxed", "custom")


def _as_in_a_variable(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    return str(value).lower() if isinstance(value, int | float) else value


_Profile = Annotated[Literal["strict", "recommended", "relaxed", "custom"], one_of(PROFILES)]
_Key = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of a Ray setting")]


class RaySettings(UserModel):
    profile: _Profile = "recommended"
    settings: dict[_Key, Annotated[Text, BeforeValidator(_as_in_a_variable)]] = Field(
        default_factory=dict
    )
    """Laid over the profile. They stay text here, because only Ray knows their types."""
