"""Defines a test file: a workload with its arguments."""

import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator

from gpufleet.benchmarks.scenario import Repository, Test
from gpufleet.benchmarks.schemas.fields import (
    Arguments,
    Label,
    Line,
    SweptVariables,
    Variables,
    as_text,
    merged,
)
from gpufleet.benchmarks.schemas.template import Template
from gpufleet.spec.fields import Many, UserModel


def _extra_args(value: Any) -> str | dict[str, str]:
    if isinstance(value, dict):
        return {as_text(flag): as_text(each) for flag, each in value.items()}
    return as_text(value)


def _grid_search(agent: str) -> str:
    if agent != "grid_search":
        raise ValueError(f'gpufleet has no agent "{agent:.60}"; it sweeps by grid_search')
    return agent


class _Repository(UserModel):
    url: Label
    commit: Label
    mount_as: Label | None = None


class Settings(UserModel):
    """What a test file says, and what a scenario's entry of 2026 may say over it."""

    description: str = ""
    cmd_args: Arguments = Field(default_factory=dict)
    extra_cmd_args: Annotated[str | dict[str, str], PlainValidator(_extra_args)] = ""
    env_vars: Variables = Field(default_factory=dict)
    extra_env_vars: SweptVariables = Field(default_factory=dict)
    extra_container_mounts: Many[Line] = ()
    git_repos: tuple[_Repository, ...] = ()
    nsys: Arguments = Field(default_factory=dict)
    dse_excluded_args: Many[str] = ()
    agent: Annotated[str, AfterValidator(_grid_search)] = "grid_search"
    agent_steps: int = 1
    agent_metrics: Many[str] = ()
    agent_reward_function: str = ""
    agent_config: Arguments = Field(default_factory=dict)


class TestFile(Settings):
    name: Label
    test_template_name: Label

    def overridden(self, by: Settings) -> "TestFile":
        said = by.model_fields_set & (TestFile.model_fields.keys() - {"test_template_name"})
        return self.model_copy(update=merged(dict(self), {key: getattr(by, key) for key in said}))

    def as_test(self, year: Literal[2024, 2026], template: Template | None) -> Test:
        return Test(
            name=self.name,
            workload=self.test_template_name,
            args=template.with_defaults(self.cmd_args) if template else self.cmd_args,
            extra_args=_shell_text(self.extra_cmd_args),
            env=self.env_vars | self.extra_env_vars,
            default_env=template.env if template else {},
            unswept=tuple(name.removeprefix("cmd_args.") for name in self.dse_excluded_args),
            mounts=self.extra_container_mounts,
            repositories=tuple(Repository(**dict(each)) for each in self.git_repos),
            profiler=_profiler(self.nsys),
            year=year,
        )


def _shell_text(extra: str | dict[str, str]) -> str:
    if isinstance(extra, str):
        return extra
    # A key may be several words, as in "--a 1 --b" = "", and a value is always one.
    return " ".join(
        f"{flag} {shlex.quote(value)}" if value else flag for flag, value in extra.items()
    )


def _profiler(nsys: dict[str, Any]) -> tuple[str, ...]:
    options = dict(nsys)
    if not options or not options.pop("enable", True):
        return ()
    head = (options.pop("nsys_binary", "nsys"), options.pop("task", "profile"))
    extra = options.pop("extra_args", [])
    flags = [
        f"--{key.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in options.items()
    ]
    return tuple(map(str, (*head, *flags, *(extra if isinstance(extra, list) else [extra]))))
