"""Implements `engine: torchrun`.

Settings are PET_ variables, so a flag in the job's script overrides one.
"""

import re
from itertools import pairwise

from gpufleet.engines import network
from gpufleet.engines.command import Command, RankPlace
from gpufleet.engines.shell import Word, commands

# Longer than any notice: it is the agent that decides when the time is up.
SHUTDOWN_SECONDS = 600

_PYTHON = re.compile(r"(.*/)?python[0-9.]*")
_LAUNCHERS = re.compile(
    r"(.*/)?(torchrun|accelerate-launch)|torch\.distributed\.(run|launch)|accelerate\.commands\.\w+"
)
_CHORES = {"pip", "venv", "ensurepip", "compileall"}
# They run the rest of their line, in an environment or under a limit.
_WRAPPERS = re.compile(r"(.*/)?(uv|conda|mamba|micromamba|pixi|poetry|pdm|timeout|stdbuf)")
# An image's own launchers would start the image's Python, which cannot see what `setup` installed.
_SHIMS = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}
_PUT_LAUNCHERS_ON_PATH = [
    'mkdir -p "$0.bin"',
    *(
        f"""printf '%s\\n' '#!/bin/sh' 'exec python -m {module} "$@"' > "$0.bin/{name}\""""
        for name, module in _SHIMS.items()
    ),
    'chmod +x "$0.bin"/*',
    'PATH="$(cd "$0.bin" && pwd):$PATH"',
]


def command(script: str, place: RankPlace) -> Command:
    # All on the first line, so that bash's errors give the user's own line numbers.
    parts = [*network.statements(place), *_PUT_LAUNCHERS_ON_PATH, under_torchrun(script)]
    return Command("; ".join(parts), _settings(place) | network.variables(place))


def _settings(place: RankPlace) -> dict[str, str]:
    return {
        # The static rendezvous keeps a node's rank, and with it the shards that it writes.
        "PET_RDZV_BACKEND": "static",
        "PET_RDZV_ID": f"{place.run_id}-{place.attempt}",
        "PET_MASTER_ADDR": place.master_address,
        "PET_MASTER_PORT": str(place.master_port),
        "PET_NNODES": str(place.nodes),
        "PET_NODE_RANK": str(place.rank),
        "NODE_RANK": str(place.rank),  # for Lightning's own launcher
        "PET_NPROC_PER_NODE": str(max(place.gpus, 1)),
        # A restart by torchrun would skip the restore, and hide a failure from the controller.
        "PET_MAX_RESTARTS": "0",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SHUTDOWN_SECONDS),
    }


def under_torchrun(script: str) -> str:
    """Gives the script's last Python program to torchrun, unless the script has a launcher."""
    found = list(commands(script))
    if any(map(_calls_a_launcher, found)):
        return script
    programs = [(words, at) for words in found if (at := _python_program_in(words)) is not None]
    if not programs:
        return script
    words, at = programs[-1]
    # After `--`, torchrun does not take the program's flags for abbreviations of its own.
    word, launcher = words[at], "torchrun --"
    if _PYTHON.fullmatch(word.bare):
        launcher = f"{word.text} -m torch.distributed.run --no-python --"
    elif at:  # `uv run train.py` and `uv run -m train` imply the Python
        launcher = "python -m torch.distributed.run --no-python -- python"
    return f"{script[: word.offset]}{launcher} {script[word.offset :]}"


def _calls_a_launcher(words: list[Word]) -> bool:
    names = [word.bare.rpartition("/")[2] for word in words]
    if names[:2] in (["pip", "install"], ["uv", "pip"], ["uv", "add"]):
        return False
    return any(map(_LAUNCHERS.fullmatch, names)) or ("accelerate", "launch") in pairwise(names)


def _python_program_in(words: list[Word]) -> int | None:
    """Returns the position at which a command's Python program starts."""
    if not _WRAPPERS.fullmatch(words[0].bare):
        return 0 if _runs_a_python_program(words) else None
    is_uv = words[0].bare.rpartition("/")[2] == "uv"
    if words[0].bare not in ("timeout", "stdbuf") and "run" not in (w.bare for w in words[1:]):
        return None
    for at, (before, word) in enumerate(pairwise(words), 1):
        if before.bare in ("--python", "-p"):
            continue
        if is_uv and word.bare == "-m":
            return None if any(each.bare in _CHORES for each in words[at + 1 : at + 2]) else at
        if _PYTHON.fullmatch(word.bare) or word.bare.endswith(".py"):
            return at if _runs_a_python_program(words[at:]) else None
    return None


def _runs_a_python_program(words: list[Word]) -> bool:
    program, *arguments = (word.bare for word in words)
    if not _PYTHON.fullmatch(program):
        return program.endswith(".py")
    for argument in arguments:
        if argument in ("-c", "-"):
            return False
        if not argument.startswith("-"):
            return argument not in _CHORES
    return False
