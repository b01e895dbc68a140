"""Tell whether two hosts see the same files under a path, without writing there."""

import os
from pathlib import Path

import psutil

from hvdtrain.distributed.inventory import machine_id

_NETWORK = ("nfs", "cifs", "smb", "lustre", "ceph", "glusterfs", "fuse.glusterfs")


def nearest_existing(path: str | Path) -> Path:
    full = Path(os.path.realpath(os.path.expanduser(path)))
    return next(place for place in (full, *full.parents) if os.path.exists(place))


def disk_of(path: str | Path) -> str:
    """Return a name that is equal on hosts that share `path`. In doubt, names differ."""
    place = nearest_existing(path)
    mounts = [m for m in psutil.disk_partitions(all=True) if place.is_relative_to(m.mountpoint)]
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    if mount and mount.fstype.startswith(_NETWORK):
        return f"{mount.device} {place.relative_to(mount.mountpoint)}"
    status = place.stat()
    return f"{machine_id()} {status.st_dev} {status.st_ino}"
