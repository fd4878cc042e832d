"""All that the first release's manual shows is still there. The list is never edited."""

import json
import pkgutil

from tests.release import surface
from tests.support.workspace import FIXTURES, REPOSITORY

RELEASED = json.loads((FIXTURES / "surface-1.json").read_text())


def test_every_command_and_flag_is_still_there():
    assert set(RELEASED["commands"]) - set(surface.commands()) == set()


def test_every_key_of_a_file_is_still_there():
    assert set(RELEASED["keys"]) - set(surface.keys()) == set()


def test_every_import_still_works():
    assert all(pkgutil.resolve_name(name) for name in RELEASED["imports"])


def test_the_manual_still_shows_every_variable():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").rglob("*.md")]
    manual = "".join(page.read_text() for page in pages)

    assert [name for name in RELEASED["variables"] if name not in manual] == []
