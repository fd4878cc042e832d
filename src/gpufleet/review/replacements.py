"""Says which changes replace a resource, for when its provider cannot be asked. Pure."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.clouds.resources import resource_rules

SECRET = "[secret]"

# What names a resource or says where it is.
_IDENTITY = """accountId availabilityZone availabilityZoneId bucket location name namePrefix network
    project region subnetId vpcId zone"""


def is_known(kind: str) -> bool:
    rules = resource_rules().get(kind.partition(":")[0])
    return not rules or kind in rules.forcing


def differences(kind: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, bool]:
    """Returns each property that differs, and whether that forces a replacement."""
    own = (rules.forcing.get(kind, "") for rules in resource_rules().values())
    names = " ".join([_IDENTITY, *own]).split()
    if new.get("userDataReplaceOnChange"):
        names += ["userData", "userDataBase64"]
    forcing = re.compile(rf"({'|'.join(map(re.escape, names))})($|[.\[])")
    return {path: bool(forcing.match(path)) for path in changed_paths(old, new)}


def changed_paths(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yields the paths at which two values differ, as Pulumi spells them.

    An empty value counts as absent, and a hidden one as equal.
    """
    if isinstance(old or new, dict) and isinstance(new or old, dict):
        old, new = old or {}, new or {}
        for key in sorted({*old, *new}):
            if not key.startswith("__"):
                step = f".{key}" if re.fullmatch(r"[A-Za-z_]\w*", key) else f"[{json.dumps(key)}]"
                yield from changed_paths(old.get(key), new.get(key), (path + step).lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (was, now) in enumerate(zip(old, new, strict=True)):
            yield from changed_paths(was, now, f"{path}[{index}]")
    elif (old or None) != (new or None) and SECRET not in (old, new):
        yield path
