"""Holds the AWS components. `AwsFleet` joins them, and each also works alone.

Annotations that name `ec2` stay unevaluated: it is slow to load, and a bucket needs none.
"""

from gpufleet.components.aws.access import Access, AccessArgs
from gpufleet.components.aws.fleet import AwsFleet
from gpufleet.components.aws.gateway import Gateway, GatewayArgs
from gpufleet.components.aws.image import Image, ImageArgs
from gpufleet.components.aws.network import Network, NetworkArgs
from gpufleet.components.aws.nodes import Nodes, NodesArgs
from gpufleet.components.aws.storage import SharedStorage, SharedStorageArgs

__all__ = [
    "Access",
    "AccessArgs",
    "AwsFleet",
    "Gateway",
    "GatewayArgs",
    "Image",
    "ImageArgs",
    "Network",
    "NetworkArgs",
    "Nodes",
    "NodesArgs",
    "SharedStorage",
    "SharedStorageArgs",
]
