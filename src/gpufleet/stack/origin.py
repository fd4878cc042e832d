"""Finds where this gpufleet was installed from.

It is on no package index, so a name alone is unsafe.
"""

import json
from collections.abc import Mapping
from functools import partial
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from gpufleet.remote import git


def own_requirement() -> str | None:
    try:
        record = distribution("gpufleet").read_text("direct_url.json")
    except PackageNotFoundError:
        return None
    return requirement_for(json.loads(record)) if record else None


def requirement_for(record: Mapping[str, Any]) -> str | None:
    """Returns the requirement that installs this gpufleet, from an installer's record.

    Returns None if only this machine could install it.
    """
    url, commit = record["url"], record.get("vcs_info", {}).get("commit_id")
    if "dir_info" in record:
        ask = partial(git.answer, Path(unquote(urlsplit(url).path)), "--git-dir=.git")
        url = ask("remote", "get-url", "origin")
        commit = ask("merge-base", "HEAD", "@{upstream}") or ask("rev-parse", "HEAD")
    found = git.parse_url(url)
    if not found or not (found.scheme in ("https", "ssh") or (not found.scheme and "@" in url)):
        return None
    address = f"https://{found.host}{found.port if found.scheme == 'https' else ''}/{found.path}"
    source = f"git+{address}@{commit}" if commit else address
    return f"gpufleet[aws,gcp] @ {source}"
