"""Takes out of a check whatever names its user, so that it can go into a public bug report."""

import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import gpufleet
from gpufleet.clouds import adapter_for, providers
from gpufleet.clouds.base import Check
from gpufleet.errors import GpufleetError
from gpufleet.home import home, host_name, login_name, owner
from gpufleet.spec.stack_file import read_stack_file
from gpufleet.spec.terms import Cloud
from gpufleet.stack.backend import Backend
from gpufleet.stack.project import Project

_LONGEST = 400
_PUBLIC = ("gpufleet", "/")
_REST = r"""[^\s"'`,;)\]]*[^\s"'`,;)\].:]"""
_SYSTEM = "usr|etc|lib|dev|proc|sbin|bin|var/lib|opt/amazon"
_HEX = "[0-9a-fA-F]{1,4}"
# In order, since an earlier pattern's text may hold a later one's.
_PATTERNS = {
    r"(?<=authorization failure message: )\S+": "<encoded>",
    rf"\barn:{_REST}": "<arn>",
    rf"\b(s3|gs)://{_REST}": "<bucket>",
    rf"\b[a-z][a-z0-9+]*://{_REST}": "<url>",
    r"[\w.+-]+@[\w-]+(\.[\w-]+)*": "<user>",
    r"\bgpufleet-[a-z0-9-]+-[0-9a-f]{16}\b": "<bucket>",
    r"""(?<=\b[Bb]ucket ["'`])[^"'`]+""": "<bucket>",
    r"""(?<=\b[Pp]roject ["'`])[^"'`]+""": "<account>",
    r"(?<=\bprojects/)[\w.:-]+": "<account>",
    rf"(?<![\w.>/])~?/(?!({_SYSTEM})/){_REST}( [\w.-]+/{_REST})*": "<path>",  # it may have spaces
    r"\b(ec2|ip)(-\d{1,3}){4}(\.[\w-]+)*": "<address>",
    r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\.?\w)": "<address>",
    rf"(?<![\w:])(({_HEX}:){{7}}|({_HEX}:)+:({_HEX}:)*){_HEX}\b": "<address>",
    r"\b[a-z]+-[0-9a-f]{8}([0-9a-f]{9})?(?![\w-])": "<id>",
    r"\bA[KSRI][IOD]A[A-Z0-9]{12,}\b": "<id>",
    r"(?<!\d)\d{10,}(?!\d)": "<account>",
}


def versions() -> Check:
    system = f"{platform.system()} {platform.machine()}"
    detail = f"gpufleet {gpufleet.__version__}, Python {platform.python_version()}, {system}"
    return Check("versions", "ok", f"{detail}, Pulumi's SDK {version('pulumi')}")


def private_names(project: Project | None, clouds: Sequence[Cloud]) -> dict[str, str]:
    """Returns the user's names that no pattern would recognise, each with its replacement."""
    names: dict[str | None, str] = {owner(): "<user>", login_name(): "<user>"}
    names |= dict.fromkeys([host_name(), host_name().partition(".")[0]], "<host>")
    names[urlsplit(Backend.current(project).url).hostname] = "<bucket>"
    names |= dict.fromkeys(map(str, [Path.home(), home()]), "<path>")
    if project:
        names[str(project.root)] = "<path>"
        names |= dict.fromkeys([project.name, project.root.name], "<project>")
        for stack in project.stack_names():
            with suppress(GpufleetError):
                fleet = read_stack_file(project.stack_file(stack)).fleet
                names |= {each.project_of(fleet): "<account>" for each in providers()}
    for cloud in clouds:
        with suppress(GpufleetError):
            names[adapter_for(cloud).project()] = "<account>"
    return {name: label for name, label in names.items() if name and name not in _PUBLIC}


def anonymous(check: Check, names: Mapping[str, str]) -> Check:
    if check.subject.startswith("stack "):  # its errors quote the user's own file
        detail = "its file is valid" if check.verdict == "ok" else "its file is not valid"
        return Check("stack", check.verdict, detail, check.remedy)
    detail, remedy = (_without(names, text) for text in (check.detail, check.remedy))
    return Check(check.subject, check.verdict, _shortened(detail), remedy)


def _without(names: Mapping[str, str], text: str) -> str:
    text = " ".join(text.split())
    for folder in sorted((name for name in names if "/" in name), key=len, reverse=True):
        text = text.replace(folder, "/folder")  # a pattern cannot tell where one with spaces ends
    for pattern, label in _PATTERNS.items():
        text = re.sub(pattern, label, text)
    for name in sorted(names, key=len, reverse=True):
        word = rf"(?<![A-Za-z0-9<]){re.escape(name)}(?![A-Za-z0-9>])"
        text = re.sub(word, names[name], text, flags=re.IGNORECASE)
    return text


def _shortened(text: str) -> str:
    """Keeps both ends, since a long error often gives its cause last."""
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]} ... {text[-half:]}"
