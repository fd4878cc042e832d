"""Defines how a task's bash takes commands from its shell server, and reports on them."""

from gpufleet.agent.job.library_path import DROP_CUDA_TOOLKIT

_PROFILE = """\
[ ! -r /etc/profile ] || . /etc/profile
for _gf_file in ~/.bash_profile ~/.bash_login ~/.profile; do
  [ ! -r "$_gf_file" ] || { . "$_gf_file"; break; }
done
"""
_PROTOCOL = r"""
export -n _gf_task _gf_window
HISTFILE=$_gf_task/history HISTCONTROL=ignoreboth
unset TMOUT
_gf_command=-

_gf_report() { builtin echo "$_gf_command $1" >>"$_gf_task/$_gf_window.reports"; }

_gf_begin() {
  local text
  builtin read -r _gf_command <"$_gf_task/$_gf_window.current"
  _gf_at=$_gf_task/$_gf_command
  builtin mapfile -t text <"$_gf_at/text"
  builtin printf '> %s\n' "${text[@]}"
  # Several lines stop at the first that fails. `set -e` would end the shell as well.
  if ((${#text[@]} > 1)); then
    _gf_strict=$_gf_at/text
    trap '_gf_code=$?; [[ ${BASH_SOURCE[0]-} != "$_gf_strict" ]] || return $_gf_code' ERR
  fi
  _gf_report begun
}

# It also runs before each prompt, since Ctrl-C abandons the rest of a line.
_gf_end() {
  _gf_report $?
  _gf_command=-
  [[ ${PROMPT_COMMAND-} == _gf_end* ]] || PROMPT_COMMAND="_gf_end;${PROMPT_COMMAND-}"
  # No function, in which a command's `declare` would be local. Anew, since `unalias -a` is common.
  builtin shopt -s expand_aliases
  builtin alias _gf="$_gf_line"
}

_gf_line='_gf_begin; . "$_gf_at/text" <"$_gf_at/0" >|"$_gf_at/1.pipe" 2>|"$_gf_at/2.pipe"; _gf_end'
_gf_end
"""


def bashrc(*, login: bool) -> str:
    """Returns the start-up file of a task's bash, which with `login` reads the profile.

    GPU images set their CUDA paths in the profile. A local shell has the script's variables.
    """
    return f"{_PROFILE}{DROP_CUDA_TOOLKIT}\n" * login + _PROTOCOL
