"""Holds an image that stays put when its family gets a newer one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, InvokeOptions, Output, ResourceOptions
from pulumi_gcp import compute

from gpufleet.clouds.gcp.api import resource_path
from gpufleet.clouds.gcp.labels import as_description
from gpufleet.components.gcp.options import described
from gpufleet.errors import BadInput


@dataclass(frozen=True)
class ImageArgs:
    source: Input[str]
    """projects/P/global/images/NAME, or .../family/NAME for the family's newest at creation."""
    subnet_id: Input[str]
    tags: Mapping[str, str] = field(default_factory=dict)


class Image(pulumi.ComponentResource):
    image_id: Output[str]

    def __init__(self, name: str, args: ImageArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:gcp:Image", name, None, opts)
        if isinstance(args.source, str) and "/family/" in args.source:
            self.image_id = self._held(name, args.source, args)
        else:
            self.image_id = Output.from_input(args.source).apply(_one_image)
        self.register_outputs({"image_id": self.image_id})

    def _held(self, name: str, source: str, args: ImageArgs) -> Output[str]:
        """Returns a family's image, held in a free template so that later nodes boot the same."""
        project, family = source.split("/")[1], source.rpartition("/")[2]
        newest = compute.get_image_output(
            project=project, family=family, opts=InvokeOptions(parent=self)
        )
        holder = compute.InstanceTemplate(
            f"{name}-{project}-{family}",
            name_prefix="gpufleet-image-",
            machine_type="e2-micro",
            disks=[{"source_image": newest.self_link.apply(resource_path)}],
            network_interfaces=[{"subnetwork": args.subnet_id}],
            description=as_description(args.tags),
            opts=described(self, "disks", "networkInterfaces"),
        )
        return holder.disks.apply(lambda disks: resource_path(disks[0].source_image or ""))


def _one_image(source: str) -> str:
    if "/family/" in source:  # its newest image would be held by a resource named after it
        raise BadInput(f"an output must name one image; give the family {source} as plain text")
    return source
