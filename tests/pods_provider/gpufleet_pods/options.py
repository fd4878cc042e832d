"""The `pods` part of a fleet."""

from gpufleet.spec.fields import UserModel


class PodsOptions(UserModel):
    env: tuple[str, ...] = ()
    """The variables of each login to a pod, as NAME=VALUE."""


FIELD = PodsOptions, PodsOptions()
