"""Finds AWS credentials and settings where there is no botocore, as on a node.

`aws_session` answers the same questions on the operator's machine.
"""

import configparser
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet.store.base import StoreError

METADATA_VARIABLE = "AWS_EC2_METADATA_SERVICE_ENDPOINT"
NO_CREDENTIALS = "AWS: no credentials; log in, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ROLE_VARIABLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)


@dataclass(frozen=True)
class Keys:
    access_key_id: str
    secret_access_key: str = field(repr=False)
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class S3Settings:
    region: str | None
    endpoint: str | None
    ca_bundle: str | None


def keys() -> Keys | None:
    """Returns the keys in the variables or the profile, or else None if the machine has a role.

    obstore fetches and renews a role's keys.
    """
    found = _keys_in({name.lower(): value for name, value in os.environ.items()})
    found = found or _keys_in(_profile())
    has_role = any(all(map(os.environ.get, names)) for names in _ROLE_VARIABLES)
    if found or has_role or has_metadata_service():
        return found
    raise StoreError(NO_CREDENTIALS)


def s3_settings() -> S3Settings:
    return S3Settings(
        os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
        os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        os.environ.get("AWS_CA_BUNDLE"),
    )


def credentials_file() -> Path:
    named = os.environ.get("AWS_SHARED_CREDENTIALS_FILE")
    return Path(named or "~/.aws/credentials").expanduser()


def has_metadata_service() -> bool:
    """Tells whether this machine has EC2's metadata service.

    It makes no request: off EC2, the service's address may be anyone's.
    """
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return False
    for path, start in (
        ("/sys/devices/virtual/dmi/id/sys_vendor", "amazon ec2"),
        ("/sys/hypervisor/uuid", "ec2"),
    ):
        with suppress(OSError):
            if Path(path).read_text().lower().startswith(start):
                return True
    return bool(os.environ.get(METADATA_VARIABLE))


def _keys_in(fields: dict[str, str]) -> Keys | None:
    key_id, secret = fields.get("aws_access_key_id"), fields.get("aws_secret_access_key")
    token = fields.get("aws_session_token") or None
    return Keys(key_id, secret, token) if key_id and secret else None


def _profile() -> dict[str, str]:
    profiles = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, KeyError, ValueError):
        profiles.read(credentials_file())
        return dict(profiles[os.environ.get("AWS_PROFILE") or "default"])
    return {}
