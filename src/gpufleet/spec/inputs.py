"""Defines a job's `inputs`: where in its folder each one appears, and where it comes from."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from gpufleet.spec.fields import Text, WorkPath


def _by_name(value: Any) -> Any:
    """Turns one source, or a list of them, into a mapping in which each keeps its own name."""
    sources = [value] if isinstance(value, str) else value
    if not isinstance(sources, list) or not all(isinstance(item, str) for item in sources):
        return value
    named: dict[str, str] = {}
    for source in sources:
        name = PurePosixPath(source.partition("?")[0] if "://" in source else source).name
        if name in named:
            raise ValueError(f'two are called "{name}"; name each, as in {{train: {source}}}')
        named[name] = source
    return named


def _source(text: str, info: ValidationInfo) -> str:
    scheme, is_url, rest = text.strip().partition("://")
    if is_url and scheme != "file":
        location, mark, query = rest.partition("?")
        if scheme.lower() not in ("s3", "gs") or not location.strip("/"):
            raise ValueError(f'"{text}" is not a path, s3://bucket/prefix or gs://bucket/prefix')
        if "*" in location:
            raise ValueError(f'"{text}" is a pattern; name one object, or a whole prefix')
        return f"{scheme.lower()}://{location.rstrip('/')}{mark}{query}"
    if not scheme:
        raise ValueError("is empty; name a path, or an s3:// or gs:// URL")
    path = Path(rest or scheme).expanduser()
    return str((info.context / path).resolve() if isinstance(info.context, Path) else path)


def _apart(inputs: dict[str, str]) -> dict[str, str]:
    for name in inputs:
        if name == ".":
            raise ValueError("an input needs a name of its own inside work_dir, such as data")
        if outer := [str(p) for p in PurePosixPath(name).parents if str(p) in inputs]:
            raise ValueError(f'"{name}" lies inside the input "{outer[0]}"')
    return inputs


Inputs = Annotated[
    dict[WorkPath, Annotated[Text, AfterValidator(_source)]],
    BeforeValidator(_by_name),
    AfterValidator(_apart),
]
