"""Opens URLs with the standard library, also where Python came without certificates."""

from __future__ import annotations

import ssl
from contextlib import suppress
from typing import Any
from urllib.request import Request, urlopen


def open_url(request: str | Request, timeout_seconds: float) -> Any:
    return urlopen(request, timeout=timeout_seconds, context=_context())


def _context() -> ssl.SSLContext | None:
    """Returns a TLS context with certifi's certificates, or None to use the system's.

    python.org's build for macOS has none.
    """
    paths = ssl.get_default_verify_paths()
    if not (paths.cafile or paths.capath):
        with suppress(ImportError):  # nodes have no certifi
            import certifi

            return ssl.create_default_context(cafile=certifi.where())
    return None
