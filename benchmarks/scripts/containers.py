"""Runs commands in an image: by pyxis on a cluster of the user's, and by enroot everywhere else."""

import shlex
from pathlib import PurePosixPath

from gpufleet.benchmarks.place import IMAGES_FOLDER, Place, shell_path
from gpufleet.benchmarks.plan import Part, folder_name, repository_folder

# enroot passes on no variable unless it is named.
_PASSED = "PMIX_ PMI_ OMPI_ SLURM_ GPUFLEET_ MASTER_ NCCL_ GLOO_ FI_ CUDA_VISIBLE_DEVICES PYTHONUN"


def is_file(image: str) -> bool:
    return image.startswith(("/", "."))


def image_file(image: str, install_path: str) -> str:
    """Returns the path of an image's file, as a word for the shell."""
    if is_file(image):
        return shlex.quote(image)
    return shell_path(install_path, IMAGES_FOLDER, f"{folder_name(image)}.sqsh")


def registry_uri(image: str) -> str:
    """Returns an image's URI for enroot, which ends the registry with `#` where Docker has `/`."""
    name = image.removeprefix("docker://")
    first, slash, rest = name.partition("/")
    names_registry = slash and "#" not in first and any(sign in first for sign in ".:")
    return f"docker://{first}#{rest}" if names_registry else f"docker://{name}"


def pyxis_flags(place: Place, part: Part, image: str) -> list[str]:
    install_path = place.install_path()
    source = image_file(image, install_path) if place.caches_images else shlex.quote(image)
    return [
        f"--container-image={source}",
        f"--container-mounts={','.join(_mounts(part, install_path))}",
        '--container-workdir="$PWD"',
        *["--no-container-mount-home"] * (not place.system.container_mount_home),
    ]


def in_enroot(part: Part, image: str, install_path: str) -> list[str]:
    names = "|".join([*_PASSED.split(), *(f"{name}$" for name in part.setting.env)])
    mounts = " ".join(f"--mount {mount}" for mount in _mounts(part, install_path))
    file = image_file(image, install_path)
    inside = shlex.quote(f'cd "$0" || exit\n{part.command.line}')
    return [
        "export PMIX_MCA_gds=hash",  # the launcher's shared memory is not in the container
        f"passed=$(compgen -e | grep -E '^({names})' | sed 's/^/--env /')",
        f'exec enroot start --rw $passed {mounts} {file} bash -c {inside} "$PWD"',
    ]


def _mounts(part: Part, install_path: str) -> list[str]:
    test = part.entry.test
    paths = [*(f"{path}:{path}" for path in part.command.mounts), *test.mounts]
    mounts = ['"$PWD:$PWD"', *map(shlex.quote, paths)]
    for repository in test.repositories:
        folder = repository_folder(repository)
        target = repository.mount_as or str(PurePosixPath("/git", folder))
        mounts.append(f"{shell_path(install_path, folder)}:{shlex.quote(target)}")
    return mounts
