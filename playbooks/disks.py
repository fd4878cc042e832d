"""Mounts the shared files and the node's local disks."""

import re
import shlex
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from pyinfra import host
from pyinfra.api import operation

from gpufleet.agent import layout
from gpufleet.playbooks.facts import Disks, LinkTarget, MountAt
from gpufleet.playbooks.text_files import replace_lines

SCRATCH_MOUNT = "/mnt/scratch"

_NFS_OPTIONS = "rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2"
# GCP's network disks are `nvme_card-pd`, so the whole model must match.
_LOCAL_DISK_MODEL = re.compile(r"Amazon EC2 NVMe Instance Storage|nvme_card\d*")
_ARRAY = "/dev/md/gpufleet"


@operation()
def shared_mount(source: str, path: str, owner: str) -> Generator[str]:
    """Mounts an NFS export, now and after a reboot. Needs `_sudo`."""
    yield from _in_fstab(path, f"{source} {path} {_nfs_settings(source)},_netdev,nofail 0 0")
    quoted = shlex.quote(path)
    mounted = host.get_fact(MountAt, path=path)[-2:]
    if mounted and mounted[1].startswith("nfs") and mounted[0] != source:
        yield f"umount -l {quoted}"  # a file system that has since been replaced
    elif mounted:
        return
    yield f"mkdir -p {quoted} && mount {quoted} && chown {shlex.quote(owner)}: {quoted}"


@operation()
def local_disks(owner: str) -> Generator[str]:
    """Joins the machine's blank local NVMe disks into one file system. Needs `_sudo`.

    Only the cloud's own scratch disks qualify, and only while they hold nothing.
    """
    disks = scratch_disks()
    if not disks or any(disk.get("fstype") or disk.get("children") for disk in disks):
        return
    device = disks[0]["name"]
    if len(disks) > 1:
        names = shlex.join(disk["name"] for disk in disks)
        yield f"mdadm --create {_ARRAY} --run --level=0 --raid-devices={len(disks)} {names}"
        device = _ARRAY
    yield f"mkfs.ext4 -q -m 0 -E nodiscard -L gpufleet {device}"
    yield from _in_fstab(SCRATCH_MOUNT, f"LABEL=gpufleet {SCRATCH_MOUNT} ext4 noatime,nofail 0 0")
    yield f"mkdir -p {SCRATCH_MOUNT} && mount -o noatime {device} {SCRATCH_MOUNT}"
    yield f"chown {shlex.quote(owner)}: {SCRATCH_MOUNT}"


@operation()
def scratch_link() -> Generator[str]:
    """Points the jobs' scratch folder at the local disks, wherever we or the image put them."""
    mount = next((point for disk in scratch_disks() for point in _mount_points(disk)), None)
    if mount and host.get_fact(LinkTarget, path=layout.SCRATCH) != [mount]:
        yield f"[ -L {layout.SCRATCH} ] || [ ! -d {layout.SCRATCH} ] || rmdir {layout.SCRATCH}"
        yield f"ln -sfn {shlex.quote(mount)} {layout.SCRATCH}"


def scratch_disks() -> list[dict[str, Any]]:
    disks = host.get_fact(Disks)
    return [
        disk for disk in disks if _LOCAL_DISK_MODEL.fullmatch((disk.get("model") or "").strip())
    ]


def _nfs_settings(source: str) -> str:
    """Returns the file system type and the mount options for an export.

    EFS exports its root, over version 4 only. Filestore's named shares speak only version 3.
    """
    if source.endswith(":/"):
        return f"nfs4 nfsvers=4.1,{_NFS_OPTIONS},noresvport"
    return f"nfs nfsvers=3,{_NFS_OPTIONS}"


def _mount_points(disk: Mapping[str, Any]) -> Iterator[str]:
    if (disk.get("mountpoint") or "").startswith("/"):
        yield disk["mountpoint"]
    for child in disk.get("children", []):
        yield from _mount_points(child)


def _in_fstab(path: str, line: str) -> Iterator[str]:
    return replace_lines("/etc/fstab", lambda entry: entry.split()[1:2] == [path], [line], "644")
