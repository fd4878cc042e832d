"""Runs iperf3 between neighbours, in both directions."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from .harness import fail, report, run
from .team import Team

_PORTS_TO_TRY = 5
_CONNECT_MS = 60_000


def rounds(nodes: int) -> list[dict[int, int]]:
    """Returns, for each round, which rank sends to which at the same time."""
    if nodes <= 2:
        return [{rank: (rank + 1) % nodes} for rank in range(nodes)]
    return [{rank: (rank + step) % nodes for rank in range(nodes)} for step in (1, -1)]


@contextmanager
def serving(team: Team) -> Iterator[int]:
    """Runs an iperf3 server, and yields its port.

    It tries several: iperf3 cannot choose a port, and another program may take the one that we
    chose.
    """
    for _ in range(_PORTS_TO_TRY):
        port = team.free_port()
        words = ["iperf3", "--server", "--forceflush", "--interval=0", f"--bind={team.address}"]
        with subprocess.Popen([*words, f"--port={port}"], stdout=subprocess.PIPE) as server:
            try:
                if any(b"listening" in line for line in server.stdout or ()):
                    yield port
                    return
            finally:
                server.kill()
    fail("the iperf3 server does not start")


def send(args: SimpleNamespace, address: str, port: int) -> Any:
    words = ["iperf3", f"--client={address}", f"--port={port}", "--json", "--interval=0"]
    words += [f"--time={args.seconds}", f"--omit={args.warmup_seconds}"]
    words += [f"--parallel={args.streams}", f"--connect-timeout={_CONNECT_MS}", *args.extra]
    done = subprocess.run(words, capture_output=True, text=True)
    try:
        found = json.loads(done.stdout)
    except ValueError:
        complaint = (done.stderr or done.stdout).partition("\n")[0]  # its whole usage may follow
        fail(f"iperf3 gave no report: {complaint}")
    if "error" in found:
        fail(f"iperf3 to {address}: {found['error']}")
    return found["end"]


def main(args: SimpleNamespace) -> None:
    team = Team()
    sent = []
    for targets in rounds(team.size):
        with ExitStack() as stack:
            port = stack.enter_context(serving(team)) if team.rank in targets.values() else None
            servers = team.share([team.address, port])
            if (target := targets.get(team.rank)) is not None:
                end = send(args, *servers[target])
                sent.append({"to": target, **{k: v for k, v in end.items() if k[:4] == "sum_"}})
            team.share()
    report(sent=sent)


if __name__ == "__main__":
    run(main)
