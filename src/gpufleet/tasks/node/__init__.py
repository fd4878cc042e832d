"""Holds the programs that are copied to a task's folder on its node. They need only Python 3.10.

The agent's `memory` and `processes` are copied with them.

`shell` runs in each tmux window, and owns that window's shell. `rpc` runs at the far end of a
connection, and carries requests in and output out. Commands need neither `rpc` nor the script.

    <task>/<window>.sock         where a shell server takes orders
    <task>/<command>/text        what the shell runs
    <task>/<command>/{1,2}       its stdout and stderr
    <task>/<command>/status      its exit code, once it has ended
"""
