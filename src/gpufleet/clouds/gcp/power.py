"""Stops and starts instances."""

from gpufleet.clouds.gcp.api import Api, reading
from gpufleet.clouds.gcp.deletion import wait_for_compute


def stop(api: Api, machine_id: str) -> None:
    """Stops a machine and discards its local SSDs. GCP refuses unless told what to do with them."""
    _carry_out(api, f"{machine_id}/stop", discardLocalSsd="true")


def start(api: Api, machine_id: str) -> None:
    _carry_out(api, f"{machine_id}/start")


def _carry_out(api: Api, path: str, **query: str) -> None:
    with reading("compute"):
        wait_for_compute(api, api.call("POST", "compute", path, None, **query))
