"""Copies a repository's two sides, and writes to neither its files nor its index."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from gpufleet.errors import BadInput

_LARGEST_COPIED = 16 << 20  # data and weights, which no Pulumi program reads
_UNSHALLOW = (
    "This clone is shallow: run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`"
)


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        if not shutil.which("git"):
            raise BadInput("a preview needs git, which is not installed")
        try:
            return cls(Path(cls(folder)._git("rev-parse", "--show-toplevel")).resolve())
        except BadInput as error:
            raise BadInput(
                f"{folder} is in no git repository that can be read; run `git init` and commit "
                f"({error})"
            ) from error

    def commit(self, ref: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        except BadInput as error:
            branch = ref.removeprefix("origin/")
            raise BadInput(
                f'the base "{ref}" is not a commit here. Check its spelling with `git branch -a`, '
                f"or run `git fetch origin {branch}:refs/remotes/origin/{branch}` and pass "
                f"--base origin/{branch}.{f' {_UNSHALLOW}.' if self._is_shallow() else ''}"
            ) from error

    def fork_point(self, ref: str) -> str:
        """Returns the commit at which this work left the base.

        What the base has gained since then is no part of the change.
        """
        base = self.commit(ref)
        try:
            return self._git("merge-base", base, "HEAD")
        except BadInput as error:
            remedy = _UNSHALLOW if self._is_shallow() else "Name the branch that it started from"
            raise BadInput(f'HEAD has no commit in common with "{ref}". {remedy}.') from error

    def export(self, commit: str, target: Path) -> None:
        """Writes a commit's files to `target`, through an index of its own.

        `git archive` would leave out export-ignore files.
        """
        target.mkdir()
        index = str(target.with_suffix(".index"))
        self._git("read-tree", "--no-sparse-checkout", commit, GIT_INDEX_FILE=index)
        self._git("checkout-index", "--all", f"--prefix={target}/", GIT_INDEX_FILE=index)

    def files(self) -> list[Path]:
        """Returns the files that `git add --all` would commit."""
        listed = self._git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        names = map(Path, dict.fromkeys(filter(None, listed.split("\0"))))
        return [n for n in names if (self.root / n).is_symlink() or (self.root / n).is_file()]

    def copy_working_tree(self, target: Path) -> None:
        target.mkdir()
        for name in self.files():
            if (self.root / name).lstat().st_size <= _LARGEST_COPIED:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.root / name, target / name, follow_symlinks=False)

    def _is_shallow(self) -> bool:
        return self._git("rev-parse", "--is-shallow-repository") == "true"

    def _git(self, *arguments: str, **variables: str) -> str:
        done = subprocess.run(
            ["git", "-c", "core.splitIndex=false", *arguments],
            cwd=self.root,
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_LFS_SKIP_SMUDGE": "1", **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise BadInput(f"git {arguments[0]}: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout).removesuffix("\n")
