"""Keeps one comment on a pull request up to date."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import count
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request

from gpufleet.errors import BadInput, GpufleetError
from gpufleet.https import open_url
from gpufleet.review.markdown import render
from gpufleet.review.report import Report

MARKER = "<!-- gpufleet preview -->\n"
MAX_BODY = 65_536
_ACTIONS_BOT = "github-actions[bot]"
_PAGE = 100
_TIMEOUT_SECONDS = 30


class Forbidden(GpufleetError):
    """The token may not do that."""


@dataclass(frozen=True)
class GitHub:
    api: str
    repository: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> "GitHub":
        token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
        repository = os.environ.get("GITHUB_REPOSITORY", "")
        if not re.fullmatch(r"[!-~]+", token) or not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
            raise BadInput("set GITHUB_TOKEN, and GITHUB_REPOSITORY as owner/name")
        api = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        return cls(api.rstrip("/"), f"/repos/{repository}", token)

    def pulls_at(self, commit: str) -> list[int]:
        """Returns the open pull requests that end in this commit. None does after a later push."""
        pulls = self._pages(f"{self.repository}/pulls")
        return [pull["number"] for pull in pulls if pull["head"]["sha"] == commit]

    def comment(self, pull: int, report: Report) -> str | None:
        """Posts or updates the report's comment, and returns its address.

        A change that never had anything to report gets no comment.
        """
        body = {"body": MARKER + render(report, MAX_BODY - len(MARKER))}
        thread, author = f"{self.repository}/issues/{pull}/comments", self._login()
        for comment in self._pages(thread):
            # Anyone can paste the marker, and a write token may edit anyone's comment.
            is_ours = (comment.get("user") or {}).get("login") == author
            if is_ours and (comment.get("body") or "").startswith(MARKER.strip()):
                path = f"{self.repository}/issues/comments/{comment['id']}"
                return str(self._call("PATCH", path, body)[0].get("html_url"))
        if not report.stacks and not report.findings:
            return None
        return str(self._call("POST", thread, body)[0].get("html_url"))

    def _login(self) -> str:
        try:
            return str(self._call("GET", "/user")[0]["login"])
        except Forbidden:  # a workflow's own token belongs to no user
            return os.environ.get("GPUFLEET_COMMENT_AUTHOR") or _ACTIONS_BOT

    def _pages(self, path: str) -> Iterator[dict[str, Any]]:
        """Yields the items of every page of a list.

        Pages are counted here, so that the token goes to no address that a reply names.
        """
        for page in count(1):
            items, links = self._call("GET", f"{path}?per_page={_PAGE}&page={page}")
            if not isinstance(items, list):
                raise GpufleetError(f"GitHub answered {path} with something other than a list")
            yield from items
            if not items or 'rel="next"' not in links:
                return

    def _call(self, method: str, path: str, body: object = None) -> tuple[Any, str]:
        headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.api + path, data, headers, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        try:
            with open_url(request, _TIMEOUT_SECONDS) as reply:
                return json.load(reply), reply.headers.get("Link", "")
        except HTTPError as error:
            said = error.read(500).decode(errors="replace").replace(self.token, "[secret]")
            kind = Forbidden if error.code == 403 and "rate limit" not in said else GpufleetError
            raise kind(f"GitHub refused {method} {path}: {error.code} {said}") from error
        except (OSError, HTTPException, ValueError) as error:
            raise GpufleetError(f"GitHub gave no answer to {method} {path}: {error}") from error
