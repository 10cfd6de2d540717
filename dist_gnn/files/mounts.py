"""Refusing buckets that are mounted as folders.

Their renames are not atomic, and each mount caches its listings, so a commit there is not safe.
"""

import os
from pathlib import Path

import psutil

from dist_gnn.errors import UserError

# For each mounting tool, as a mount's type or device names it: the URI scheme that reaches the bucket itself.
_SCHEMES = {
    "gcsfuse": "gs://",
    "mountpoint-s3": "s3://",
    "s3fs": "s3://",
    "goofys": "s3://",
    "geesefs": "s3://",
    "blobfuse": "abfs://",
    "rclone": "s3://, gs:// or abfs://",
}


def refuse_mounted_bucket(folder: str) -> None:
    """Refuses a folder whose nearest mount is a bucket."""
    path = Path(os.path.realpath(folder))
    enclosing = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not enclosing:
        return
    mount = sorted(enclosing, key=lambda mount: len(mount.mountpoint))[-1]
    for tool, scheme in _SCHEMES.items():
        if "fuse" in mount.fstype and (tool in mount.fstype or mount.device.startswith(tool)):
            raise UserError(
                f"Cannot write safely to {folder}: it is in a bucket that {tool} has mounted, where two "
                f"commands could destroy each other's work. Give the bucket's own URI, with {scheme}."
            )
