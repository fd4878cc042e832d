"""A provider whose nodes are containers on this machine, each behind an SSH port of its own."""

from pathlib import Path

from gpufleet.clouds.provider import Provider


class Pods(Provider):
    bills = True
    node = "container"
    poweroff = None

    adapter = "gpufleet_pods.adapter:PodsAdapter"
    component = "gpufleet_pods.component:PodsFleet"
    options = "gpufleet_pods.options:FIELD"
    price_list = Path(__file__).with_name("vms.csv")
