"""Finds where state lives: the user's own Pulumi backend if they have one, or else a folder."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import quote, unquote

from gpufleet import tools
from gpufleet.errors import GpufleetError
from gpufleet.home import home, host_name
from gpufleet.stack.project import Project
from gpufleet.store import FolderStore, Store, open_store

_PASSPHRASE_VARIABLES = ("PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE")
_RECORDS = ".gpufleet"
_BUCKETS = ("s3://", "gs://")


@dataclass(frozen=True)
class Backend:
    url: str

    @classmethod
    def current(cls, project: Project | None = None) -> "Backend":
        """Returns the backend in use, or else gpufleet's own folder.

        It looks in Pulumi's own order: the environment, the project, then `pulumi login`.
        """
        url = os.environ.get("PULUMI_BACKEND_URL") or (project and project.backend_url) or _login()
        if not url:
            return cls(_folder_url(home() / "state"))
        if url.startswith("file://"):  # made absolute, because Pulumi is run from other folders
            base = project.root if project else Path.cwd()
            return cls(_folder_url(base / _folder_of(url)))
        return cls(url)

    @property
    def is_service(self) -> bool:
        """Tells whether it is Pulumi Cloud or the like.

        Such a service keeps secrets itself, and needs no passphrase.
        """
        return self.url.startswith(("http://", "https://"))

    @property
    def folder(self) -> Path | None:
        return _folder_of(self.url) if self.url.startswith("file://") else None

    @cached_property
    def records(self) -> Store:
        """Returns the store of gpufleet's records.

        It is beside the state, where that is in a folder or a bucket, so that a team shares them.
        """
        if self.folder:
            return FolderStore(self.folder / _RECORDS)
        if self.url.startswith(_BUCKETS):
            location, mark, options = self.url.partition("?")
            return open_store(f"{location.rstrip('/')}/{_RECORDS}{mark}{options}")
        return FolderStore(home() / "records" / quote(self.url, safe=""))

    @cached_property
    def state_files(self) -> Store | None:
        """Returns the store of Pulumi's own files, on the backends where we can read them."""
        if self.folder:
            return FolderStore(self.folder)
        return open_store(self.url) if self.url.startswith(_BUCKETS) else None

    def settings(self) -> dict[str, str]:
        """Returns what a shell needs so that plain `pulumi` sees the stacks that gpufleet sees."""
        if self.url == _folder_url(home() / "state"):
            (home() / "state").mkdir(parents=True, exist_ok=True)
        settings = {"PULUMI_BACKEND_URL": self.url}
        # gpufleet puts no secret in state, so there is nothing for a passphrase to guard.
        has_passphrase = any(name in os.environ for name in _PASSPHRASE_VARIABLES)
        if not has_passphrase and not self.is_service:
            settings["PULUMI_CONFIG_PASSPHRASE"] = ""
        return settings

    def environment(self) -> dict[str, str]:
        """Returns the environment for a Pulumi process of ours."""
        host_name()  # its lock will carry this name, which must be known as ours later
        return {
            **os.environ,
            **self.settings(),
            "PATH": f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{pulumi_folder()}",
            "PULUMI_PYTHON_CMD": sys.executable,
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "GPUFLEET_HOME": str(home()),
        }


def pulumi_folder() -> Path:
    """Returns the folder that holds the CLI and its Python language host."""
    return tools.find(tools.PULUMI).resolve().parent


def _login() -> str | None:
    pulumi_home = os.environ.get("PULUMI_CREDENTIALS_PATH") or os.environ.get("PULUMI_HOME")
    try:
        credentials = Path(pulumi_home or Path.home() / ".pulumi") / "credentials.json"
        fields = json.loads(text := credentials.read_text())
    except (OSError, ValueError):
        fields = {}
    if "$pulumiSecureStore" in fields:
        return _encrypted_login(tools.find(tools.PULUMI), text)
    current: str | None = fields.get("current")
    return current or ("https://api.pulumi.com" if os.environ.get("PULUMI_ACCESS_TOKEN") else None)


@cache
def _encrypted_login(pulumi: Path, credentials: str) -> str:
    """Asks Pulumi, which alone can read them, once for each text of the credentials."""
    command = [str(pulumi), "whoami", "--json", "--non-interactive"]
    done = subprocess.run(command, cwd="/", capture_output=True, text=True)
    url = "" if done.returncode else str(json.loads(done.stdout)["url"])
    # For a service it shows the console's address, and not the API's.
    if console := re.match(r"(https?://)app(\.[^/]+)", url):
        return f"{console[1]}api{console[2]}"
    if not url or url.startswith("http"):
        said = " ".join(done.stderr.split()) or f"it shows {url}"
        raise GpufleetError(
            f"Pulumi's login is encrypted, and `pulumi whoami` names no backend ({said}); "
            "set PULUMI_BACKEND_URL"
        )
    return url


def _folder_of(url: str) -> Path:
    return Path(unquote(url.removeprefix("file://").partition("?")[0])).expanduser()


def _folder_url(folder: Path) -> str:
    escaped = "".join(quote(char) if char in "%#?" else char for char in str(folder.resolve()))
    return f"file://{escaped}"
