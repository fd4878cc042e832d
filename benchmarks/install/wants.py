"""Lists what a plan needs on each machine, and builds the command that asks what one lacks."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpufleet.benchmarks.place import PYTHON_FOLDER, Place, shell_path
from gpufleet.benchmarks.plan import Part
from gpufleet.benchmarks.scripts import containers

LACKS = "lacks "
# It looks without importing, which takes TensorFlow ten seconds.
_FIND_MODULES = (
    "import importlib.util as u, sys; "
    f"[print('{LACKS}module', name) for name in sys.argv[1:] if not u.find_spec(name)]"
)


@dataclass
class Wants:
    programs: dict[str, str] = field(default_factory=dict)
    """Each with its Debian package."""
    modules: dict[str, str] = field(default_factory=dict)
    """Each with its requirement."""
    images: list[str] = field(default_factory=list)
    repositories: dict[str, tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable[Part], place: Place) -> "Wants":
        wants, images = cls(), dict[str, None]()
        # On a cluster of the user's we see only the login node, which runs no test.
        runs_here = place.scheduler != "slurm" or place.inventory is not None
        for part in parts:
            wants.modules |= part.needs.pip
            wants.repositories |= part.needs.git
            images |= dict.fromkeys(part.needs.images if place.caches_images else ())
            if runs_here:
                wants.programs |= part.needs.apt
                wants.programs |= {"mpirun": "openmpi-bin"} if part.command.launch == "mpi" else {}
        wants.images = [image for image in images if not containers.is_file(image)]
        wants.programs |= {"enroot": "enroot"} if images else {}
        wants.programs |= {"git": "git"} if wants.repositories else {}
        return wants

    def probe(self, install_path: str, shell: str) -> str:
        """Returns a command that prints what a machine lacks, in lines that `lacking` reads."""
        checks = {f"program {name}": f"command -v {shlex.quote(name)}" for name in self.programs}
        for image in self.images:
            checks[f"image {image}"] = f"test -e {containers.image_file(image, install_path)}"
        for folder in self.repositories:
            checks[f"repository {folder}"] = f"test -e {shell_path(install_path, folder)}"
        lines = [f'PATH={shell_path(install_path, PYTHON_FOLDER, "bin")}:"$PATH"', "cd /"]
        for what, check in checks.items():
            lines.append(f"{check} > /dev/null || printf '%s\\n' {shlex.quote(LACKS + what)}")
        if self.modules:
            lines.append(shlex.join(["python3", "-c", _FIND_MODULES, *self.modules]))
        return f"{shell} {shlex.quote(chr(10).join(lines))}"

    def lacking(self, lines: Iterable[str]) -> "Wants":
        said = {line.removeprefix(LACKS) for line in lines if line.startswith(LACKS)}
        return Wants(
            {name: value for name, value in self.programs.items() if f"program {name}" in said},
            {name: value for name, value in self.modules.items() if f"module {name}" in said},
            [image for image in self.images if f"image {image}" in said],
            {k: v for k, v in self.repositories.items() if f"repository {k}" in said},
        )

    @property
    def names(self) -> list[str]:
        return [*self.programs, *self.modules, *self.images, *self.repositories]
