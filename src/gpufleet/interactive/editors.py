"""Builds the entries of an SSH config, with which editors, scp and rsync reach a fleet."""

from pathlib import Path

from gpufleet.control.named_fleet import NamedFleet
from gpufleet.home import home
from gpufleet.parallel import each
from gpufleet.remote.openssh import config_entry
from gpufleet.remote.ssh import SshConnection
from gpufleet.spec.inventory import Node


def alias_of(name: str) -> str:
    return name.replace("/", "-")


def entries_folder() -> Path:
    return home() / "ssh" / "fleets"


def ssh_config(fleet: NamedFleet) -> str:
    """Returns the fleet's SSH config, in which `NAME` is rank 0 and `NAME-<rank>` is any node."""
    return "\n".join(each(lambda node: _entry(fleet, node), fleet.inventory.nodes))


def _entry(fleet: NamedFleet, node: Node) -> str:
    connection, alias = fleet.access.connection(node), alias_of(fleet.name)
    if isinstance(connection, SshConnection):
        aliases = [f"{alias}-{node.rank}"] if node.rank else [alias, f"{alias}-0"]
        jump = connection.jump.target if connection.jump else None
        return config_entry(aliases, connection.target, jump)
    place = "this machine" if fleet.inventory.simulated else f"your own host {node.address}"
    return f"# Node {node.rank} needs no entry: it is the folder {node.folder} on {place}.\n"
