"""Tells gloo, NCCL and libfabric which network joins the nodes.

Only a node knows its interfaces, so most of this is bash that runs there.
"""

import shlex

from gpufleet.clouds import provider_of
from gpufleet.engines.command import RankPlace

# Left alone, gloo takes the host name's address, often 127.0.1.1, and NCCL the first interface.
_FIND_INTERFACE = (
    "gpufleet_interface=$(exec 2> /dev/null; "
    "master=$(getent ahostsv4 {master} | awk 'NR == 1 {{print $1}}'); "
    """own=$(ip -o route get "$master" | sed -n 's/.* src \\([^ ]*\\).*/\\1/p'); """
    """ip -o address show to "$own" | awk 'NR == 1 {{print $2}}'"""
    ") || true"
)
_LOOPBACK = "case $OSTYPE in linux*) gpufleet_interface=lo;; *) gpufleet_interface=lo0;; esac"
_USE_INTERFACE = (
    'if [ -n "$gpufleet_interface" ]; then export '
    'GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME-$gpufleet_interface}" '
    'NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME-=$gpufleet_interface}"; fi'
)


def statements(place: RankPlace) -> list[str]:
    """Returns bash that exports each network variable which the job has not set itself."""
    provider = provider_of(place.cloud)
    if provider.node == "folder" or place.nodes == 1:
        return [_LOOPBACK, _USE_INTERFACE]
    find = _FIND_INTERFACE.format(master=shlex.quote(place.master_address))
    return [find, _USE_INTERFACE, *provider.interconnect(place.machine)[0]]


def variables(place: RankPlace) -> dict[str, str]:
    return provider_of(place.cloud).interconnect(place.machine)[1] if place.nodes > 1 else {}
