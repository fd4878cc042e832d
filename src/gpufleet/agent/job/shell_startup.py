"""Writes the file that every bash of a job reads first, which lets `conda activate` work.

A user's shell gets that function from `~/.bashrc`, which scripts do not read.
"""

from __future__ import annotations

import re
import shlex

from gpufleet.agent.layout import JobFolder
from gpufleet.files import write_atomically

VARIABLES = ("PATH", "BASH_ENV", "GPUFLEET_BASH_ENV")
"""Those that the lines of `install` set."""
_FILE = "gpufleet-bash-env"
# It starts no process until one of its functions is called.
_TEXT = r"""
if [ -f "${GPUFLEET_BASH_ENV-}" ]; then . "$GPUFLEET_BASH_ENV"; fi
{
  _gpufleet_find() {
    local exe folder
    for exe in "${CONDA_EXE-}" "${MAMBA_EXE-}"; do
      if [ "${exe##*/}" = "$1" ] && [ -x "$exe" ]; then _gpufleet_exe=$exe; return; fi
    done
    if type -P "$1" > /dev/null; then _gpufleet_exe=$1; return; fi
    for folder in {~,/opt}/{miniforge3,miniconda3,miniconda,anaconda3,mambaforge,conda}; do
      if [ -x "$folder/bin/$1" ]; then _gpufleet_exe=$folder/bin/$1; return; fi
    done
    return 1
  }
  _gpufleet_load() {
    local exe script hook
    if ! _gpufleet_find "$1"; then command "$@"; return; fi
    exe=$(type -P "$_gpufleet_exe")
    script=${exe%/*}/../etc/profile.d/conda.sh
    if [ ! -f "$script" ] && [ -L "$exe" ]; then
      exe=$(readlink -f "$exe")
      script=${exe%/*}/../etc/profile.d/conda.sh
    fi
    unset -f "$1"
    if [ "$1" != conda ] && hook=$("$exe" shell hook --shell bash 2> /dev/null); then
      eval "$hook"
    elif [ -f "$script" ]; then
      . "$script"
      if [ "$1" = mamba ] && [ -f "${script%/*}/mamba.sh" ]; then . "${script%/*}/mamba.sh"; fi
    elif [ "$1" = conda ]; then
      eval "$("$exe" shell.bash hook)"
    fi
    "$@"
  }
  for _gpufleet_name in conda mamba micromamba; do
    if ! declare -F "$_gpufleet_name" > /dev/null && _gpufleet_find "$_gpufleet_name"; then
      eval "$_gpufleet_name() { _gpufleet_load $_gpufleet_name \"\$@\"; }"
    fi
  done
  unset _gpufleet_name _gpufleet_exe
} 2> /dev/null  # or `bash -x` would trace all of this
"""
# Where `pip install --user` and the installers of uv and Poetry put their programs.
_USER_PROGRAMS = 'case ":$PATH:" in *:~/.local/bin:*) ;; *) export PATH=$PATH:~/.local/bin ;; esac'


def install(job: JobFolder) -> list[str]:
    """Writes the file, and returns the bash lines that put it in front of the user's own."""
    path = job.path / _FILE
    if not path.exists() or path.read_text() != _TEXT:
        write_atomically(path, _TEXT.encode())
    escaped = re.sub(r"[$`\\]", r"\\\g<0>", str(path))  # bash expands the value once more
    return [
        _USER_PROGRAMS,
        f'case ${{BASH_ENV-}} in */{_FILE} | "") ;; *) export GPUFLEET_BASH_ENV=$BASH_ENV ;; esac',
        f"export BASH_ENV={shlex.quote(escaped)}",
    ]
