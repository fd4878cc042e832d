"""Stores bytes under keys, in a folder or a bucket, with create-if-absent."""

from pathlib import Path

from gpufleet.errors import BadInput
from gpufleet.store.base import AlreadyExists, NoBucket, NotFound, Store, Stored, StoreError
from gpufleet.store.folder import FolderStore

__all__ = [
    "AlreadyExists",
    "FolderStore",
    "NoBucket",
    "NotFound",
    "Store",
    "StoreError",
    "Stored",
    "open_store",
]


def open_store(url: str) -> Store:
    """Opens the store at a path, or at a `file://`, `s3://` or `gs://` URL."""
    scheme, separator, rest = url.partition("://")
    if not separator or scheme == "file":
        return FolderStore(Path(rest or url).expanduser())
    if scheme == "s3":
        from gpufleet.store.s3 import S3Store

        return S3Store(url)
    if scheme == "gs":
        from gpufleet.store.gcs import GcsStore

        return GcsStore(url)
    raise BadInput(f"{url} is not a store; use a folder, or an s3:// or gs:// URL")
