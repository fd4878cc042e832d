"""Pulls an image from the cloud's own registry, with a login that the node's role obtains.

It runs as a process of its own, so that a stop ends it as it would end the pull.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request

from gpufleet.agent.job.repositories import repository_of
from gpufleet.agent.job.runtimes import login_file
from gpufleet.agent.metadata import Metadata
from gpufleet.errors import GpufleetError
from gpufleet.https import open_url
from gpufleet.retries import doubling, retry

_REFUSED = re.compile(r"denied|unauthorized|\b403\b", re.IGNORECASE)
_NO_ROLE = "the metadata service gave no credentials for the node's role"
_ECR_BODY = b"{}"
_LONGEST_PAUSE_SECONDS = 15


class _NotYet(GpufleetError):
    """A later try may succeed, as it does once a new grant has come into force."""


def main(arguments: Sequence[str]) -> int:
    """Pulls the image, given it, the login's file, the seconds to wait and the pull's command."""
    image, file, patience, *command = arguments

    def once() -> int:
        Path(file).write_text(login_file(image, *_login(image)))
        return _pull(command)

    def say_once(error: _NotYet, pause: float) -> None:
        if pause == 1:
            print(f"waiting for the node's grant on the image: {error}", flush=True)

    pauses = doubling(1, _LONGEST_PAUSE_SECONDS)
    try:
        return retry(once, _NotYet, pauses, seconds=float(patience), on_retry=say_once)
    except _NotYet as error:
        raise GpufleetError(f"the node's role cannot pull {image}: {error}") from None


def _pull(command: Sequence[str]) -> int:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = done.stderr.decode(errors="replace")
    if done.returncode and _REFUSED.search(last := said.strip().rpartition("\n")[2]):
        raise _NotYet(last)
    sys.stderr.write(said)
    return done.returncode


def _login(image: str) -> tuple[str, str]:
    metadata = Metadata(os.environ.get("GPUFLEET_METADATA_URL"))
    if repository := repository_of(image, "aws"):
        return _ecr_login(metadata, repository.split(":")[3])
    reply = metadata.of_gcp("instance/service-accounts/default/token")
    if not (token := reply.fields().get("access_token")):
        raise _NotYet(_NO_ROLE)
    return "oauth2accesstoken", str(token)


def _ecr_login(metadata: Metadata, region: str) -> tuple[str, str]:
    role = metadata.of_aws("iam/security-credentials/")
    keys = metadata.of_aws(f"iam/security-credentials/{role.text}").fields()
    if "SecretAccessKey" not in keys:
        raise _NotYet(_NO_ROLE)
    custom = os.environ.get("AWS_ENDPOINT_URL_ECR") or os.environ.get("AWS_ENDPOINT_URL")
    url = (custom or f"https://api.ecr.{region}.amazonaws.com").rstrip("/") + "/"
    try:
        headers = signed_headers(url, region, keys, time.time())
        with open_url(Request(url, _ECR_BODY, headers), 30) as reply:
            token = json.load(reply)["authorizationData"][0]["authorizationToken"]
    except HTTPError as error:  # the rest of the reply can echo the role's token
        kind = re.search(rb'"__type": ?"([^"]+)"', error.read())
        raise _NotYet(f"ECR answered {kind[1].decode() if kind else error.code}") from None
    except (OSError, LookupError, ValueError) as error:
        raise _NotYet(f"ECR gave no login: {error}") from None
    user, _, password = base64.b64decode(token).decode().partition(":")
    return user, password


def signed_headers(url: str, region: str, keys: Mapping[str, object], now: float) -> dict[str, str]:
    """Returns the headers of GetAuthorizationToken, by Signature Version 4. Nodes have no SDK."""
    moment, target = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now)), urlsplit(url)
    headers = {  # in the order that the signature needs
        "content-type": "application/x-amz-json-1.1",
        "host": target.netloc,
        "x-amz-date": moment,
        "x-amz-security-token": str(keys["Token"]),
        "x-amz-target": "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    }
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join(["POST", target.path, "", *lines, "", names, _digest(_ECR_BODY)])
    scope = f"{moment[:8]}/{region}/ecr/aws4_request"
    statement = "\n".join(["AWS4-HMAC-SHA256", moment, scope, _digest(request.encode())])
    signature = f"AWS4{keys['SecretAccessKey']}".encode()
    for part in (*scope.split("/"), statement):
        signature = hmac.digest(signature, part.encode(), "sha256")
    fields = f"Credential={keys['AccessKeyId']}/{scope}, SignedHeaders={names}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}, Signature={signature.hex()}"}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
