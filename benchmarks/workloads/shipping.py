"""Builds commands that run our own programs, and reads the results that those print."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gpufleet.benchmarks.workloads.base import Command, Needs, Output, Setting, Unusable
from gpufleet.benchmarks.workloads.reading import only_line, refuse_failures, whole_lines
from gpufleet.errors import BadInput

TORCH = Needs(pip={"torch": "torch", "numpy": "numpy"})
Device = Literal["GPU", "CPU"]


def program(name: str, arguments: Mapping[str, Any]) -> Command:
    line = shlex.join(["python3", "-m", f"programs.{name}", json.dumps(arguments)])
    return Command(line, files={**_sources("__init__"), **_sources(name)})


@cache
def _sources(module: str) -> Mapping[str, str]:
    """Returns, by path, the sources of a program and of the sibling modules that it imports."""
    path = f"programs/{module}.py"
    sources = {path: files(__package__).joinpath(path).read_text("utf-8")}
    for sibling in re.findall(r"^from \.(\w+) import", sources[path], re.MULTILINE):
        sources |= _sources(sibling)
    return sources


def refuse_extra_args(setting: Setting) -> None:
    if setting.extra_args.strip():
        raise BadInput(f'this workload takes no extra_cmd_args, and has "{setting.extra_args}"')


def refuse_failed_programs(outputs: Sequence[Output]) -> None:
    """Raises Unusable if a program failed, quoting a cause before what other nodes made of it."""
    for sign in (r"^error: ", r"^(\[rank\d+\]: )?[\w.]+(Error|Exception)\b[:(]", r"^stopped: "):
        refuse_failures(outputs, sign)


class Result(BaseModel):
    """What a program prints last."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def printed_in(cls, output: Output) -> Self:
        line = only_line(whole_lines(output.stdout), r"result: (.*)", f"{output.node}'s result")
        try:
            return cls.model_validate_json(line[1])
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise Unusable(f"{output.node}'s result is garbled: {where}{problem['msg']}") from error
