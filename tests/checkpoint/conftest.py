import itertools

import pytest

from gpufleet.checkpoint import Repository
from gpufleet.store import open_store
from tests.checkpoint.support import Memory, Watched, files_in, write_tree
from tests.support.minio import MINIO


@pytest.fixture(params=["memory", MINIO])
def store(request):
    if request.param == "memory":
        return Memory()
    return Watched(open_store(request.getfixturevalue("minio").url()))


@pytest.fixture
def repo(store):
    return Repository(store)


@pytest.fixture
def new_folder(tmp_path):
    numbers = itertools.count()
    return lambda: tmp_path / f"folder {next(numbers)}"


@pytest.fixture
def tree(new_folder):
    return lambda **files: write_tree(new_folder(), files)


@pytest.fixture
def restored(store, new_folder):
    """The files that a new client gets back."""

    def restore(source=store, **options):
        folder = new_folder()
        Repository(source.client()).restore(folder, **options)
        return files_in(folder)

    return restore
