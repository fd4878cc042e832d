"""Holds the GCP components. `GcpFleet` joins them, and each also works alone.

Annotations that name `compute` stay unevaluated: it is slow to load, and a bucket needs none.
"""

from gpufleet.components.gcp.access import Access, AccessArgs
from gpufleet.components.gcp.fleet import GcpFleet
from gpufleet.components.gcp.gateway import Gateway, GatewayArgs
from gpufleet.components.gcp.image import Image, ImageArgs
from gpufleet.components.gcp.machine import MachineArgs
from gpufleet.components.gcp.network import Network, NetworkArgs
from gpufleet.components.gcp.nodes import Nodes, NodesArgs
from gpufleet.components.gcp.storage import SharedStorage, SharedStorageArgs

__all__ = [
    "Access",
    "AccessArgs",
    "Gateway",
    "GatewayArgs",
    "GcpFleet",
    "Image",
    "ImageArgs",
    "MachineArgs",
    "Network",
    "NetworkArgs",
    "Nodes",
    "NodesArgs",
    "SharedStorage",
    "SharedStorageArgs",
]
