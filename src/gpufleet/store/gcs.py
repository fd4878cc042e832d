"""Implements a store in a Google Cloud Storage bucket."""

import os
from functools import cached_property
from typing import Any

import obstore.store

from gpufleet.store import gcp_login
from gpufleet.store.bucket import BucketStore


class GcsStore(BucketStore):
    """At `gs://bucket/prefix`. An emulator is named by `?endpoint=` or STORAGE_EMULATOR_HOST."""

    largest_put = 5 << 40

    @cached_property
    def _emulator(self) -> str | None:
        host = self._options.get("endpoint") or os.environ.get("STORAGE_EMULATOR_HOST")
        return (host if "://" in host else f"http://{host}").rstrip("/") if host else None

    def _login(self) -> dict[str, str]:
        return gcp_login.for_storage(emulated=bool(self._emulator))

    def _connect(self, login: dict[str, str], client_options: Any, retry_config: Any) -> Any:
        config: Any = {**login, "base_url": self._emulator or "https://storage.googleapis.com"}
        client_options["allow_http"] = bool(self._emulator)
        return obstore.store.GCSStore(
            self._bucket, config=config, client_options=client_options, retry_config=retry_config
        )
