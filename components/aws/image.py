"""Holds an image id that stays put when AWS publishes a newer image."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pulumi
from pulumi import Input, InvokeOptions, Output, ResourceOptions
from pulumi_aws import ec2, ssm

from gpufleet.clouds.aws.machines import IMAGE_PARAMETERS


@dataclass(frozen=True)
class ImageArgs:
    family: str
    """A key of `gpufleet.clouds.aws.machines.IMAGE_PARAMETERS`."""
    image_id: Input[str] | None = None
    """Without one, the family's newest image at creation is used from then on."""
    tags: Mapping[str, str] = field(default_factory=dict)


class Image(pulumi.ComponentResource):
    image_id: Output[str]

    def __init__(self, name: str, args: ImageArgs, opts: ResourceOptions | None = None) -> None:
        super().__init__("gpufleet:aws:Image", name, None, opts)
        newest = args.image_id or pulumi.Output.unsecret(
            ssm.get_parameter_output(
                name=IMAGE_PARAMETERS[args.family], opts=InvokeOptions(parent=self)
            ).value
        )
        # A launch template, which is free, holds the id. Ignoring changes on the instances
        # instead would give added and replaced nodes another image than the rest.
        holder = ec2.LaunchTemplate(
            f"{name}-{args.family}",
            image_id=newest,
            tags=args.tags,
            opts=ResourceOptions(parent=self, ignore_changes=[] if args.image_id else ["imageId"]),
        )
        self.image_id = Output.from_input(args.image_id or holder.image_id.apply(str))
        self.register_outputs({"image_id": self.image_id})
