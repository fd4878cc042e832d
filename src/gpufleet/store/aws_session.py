"""Holds the operator's AWS login, for stores and for the cloud adapter alike."""

import os
import random
import threading
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import BotoCoreError, ClientError

from gpufleet.store.aws_login import (
    NO_CREDENTIALS,
    Keys,
    S3Settings,
    credentials_file,
    has_metadata_service,
)
from gpufleet.store.base import StoreError

_CONFIG = Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard"})
_MANY_AT_ONCE = Config(max_pool_connections=256)
_THROTTLED_ATTEMPTS = 16  # about a minute
_lock = threading.Lock()  # clients are safe to share between threads, but sessions are not


def roaming_client(service: str) -> Any:
    """Returns one client for all regions: each call names its own in an extra `Region` argument.

    A client for each of thirty regions would cost most of a second.
    """
    with _lock:
        return _current().roaming_client(service)


def has_credentials() -> bool:
    with _lock:
        return _current().core.get_credentials() is not None


def account_key() -> str:
    """Tells accounts apart without a request: by id if the credentials carry it, else by key."""
    with _lock:
        credentials = _current().core.get_credentials().get_frozen_credentials()
    return str(getattr(credentials, "account_id", None) or credentials.access_key)


def keys() -> Keys:
    """Returns the login's keys, which are renewed when they are about to expire."""
    try:
        with _lock:
            credentials = _current().core.get_credentials()
            frozen = credentials and credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError, RuntimeError) as error:  # the last, if renewed but expired
        raise StoreError(f"AWS: the login failed: {error}") from error
    if not frozen:
        raise StoreError(NO_CREDENTIALS)
    return Keys(frozen.access_key, frozen.secret_key, frozen.token)


def s3_settings() -> S3Settings:
    with _lock:
        core = _current().core
        endpoints = ConfiguredEndpointProvider(core.full_config, core.get_scoped_config(), "s3")
        ignored = core.get_config_variable("ignore_configured_endpoint_urls")
        return S3Settings(
            os.environ.get("AWS_REGION") or core.get_config_variable("region"),
            None if ignored else endpoints.provide(),
            core.get_config_variable("ca_bundle"),
        )


def home_region() -> str:
    """Returns the region for a request that is about no region in particular."""
    with _lock:
        return _current().home_region


class _Session:
    def __init__(self) -> None:
        self.core: Any = botocore.session.get_session()
        if not has_metadata_service():  # asking would only cost two time-outs
            self.core.get_component("credential_provider").remove("iam-role")
        self.home_region: str = self.core.get_config_variable("region") or "us-east-1"
        self._roaming: dict[str, Any] = {}

    def roaming_client(self, service: str) -> Any:
        if service not in self._roaming:
            config = _CONFIG.merge(_MANY_AT_ONCE)
            made = self.core.create_client(service, self.home_region, config=config)
            made.meta.events.register("provide-client-params", _sign_for_region)
            made.meta.events.register("before-endpoint-resolution", _send_to_region)
            made.meta.events.register("needs-retry.ec2", _pause_if_throttled)
            _read_certificates_once(made)
            self._roaming[service] = made
        return self._roaming[service]


def _sign_for_region(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    context["signing"] = {"region": params.pop("Region")}


def _send_to_region(builtins: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    builtins["AWS::Region"] = context["signing"]["region"]


def _pause_if_throttled(response: Any, attempts: int, **_: Any) -> float | None:
    """Returns the pause before a request that EC2 has throttled is sent again, or None.

    This outlasts botocore's own tries, which are all that other errors get.

    The same request is sent again, with its token, so a launch is never made twice.
    """
    code = response and response[1].get("Error", {}).get("Code")
    if code == "RequestLimitExceeded" and attempts < _THROTTLED_ATTEMPTS:
        return random.uniform(0, min(attempts, 10))
    return None


def _read_certificates_once(made: Any) -> None:
    """Makes a client read the CA bundle only once.

    For each new connection, botocore reads the whole CA bundle again into the one TLS context that
    they share. At 40 ms a time, that would be most of the wait for thirty regions.
    """
    try:
        context = made._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
        read, reading = cache(context.load_verify_locations), threading.Lock()
    except (AttributeError, KeyError):  # a botocore that is built otherwise is only slower
        return

    def read_once(*args: Any, **kwargs: Any) -> None:
        with reading:
            read(*args, **kwargs)

    context.load_verify_locations = read_once


def _current() -> _Session:
    """Returns a session that follows the AWS variables, and keys that are renewed on disk."""
    names = [name for name in os.environ if name.startswith("AWS_")]
    stored_keys = b""
    with suppress(OSError, RuntimeError):  # the last, for a user with no home
        stored_keys = credentials_file().read_bytes()
    return _session_for(frozenset((name, os.environ[name]) for name in names), stored_keys)


@lru_cache(maxsize=1)
def _session_for(variables: frozenset[tuple[str, str]], stored_keys: bytes) -> _Session:
    return _Session()
