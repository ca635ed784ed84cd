"""Refuse a system on which jobs could not be started, or kept apart."""

import errno
import logging
import os
import tempfile
from pathlib import Path

import psutil

from nago.errors import ConfigError

_LOCAL_LOCKS = ("localflock", "nolock", "local_lock=all", "local_lock=flock")
"""The options of Lustre and NFS under which a lock holds on one machine only."""
log = logging.getLogger(__name__)


def check_platform(user: str, output: Path, is_remote: bool) -> None:
    """`user` is what needs processes and locks, such as "The local engine". Nothing is left on the disk."""
    if not hasattr(os, "fork"):
        raise ConfigError(f"{user} needs Linux or macOS. On Windows, use WSL, or the inline engine.")
    import fcntl

    folder = next(path for path in (output.resolve(), *output.resolve().parents) if path.is_dir())
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # Others show when the folder is written.
            raise ConfigError(
                f"{user} needs locks, and the file system of {folder} has no flock ({error.strerror}). Choose an "
                "--output on another one, or have it mounted with the option flock."
            ) from error
    if is_remote:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
        options = max(mounts, key=lambda mount: len(mount.mountpoint)).opts.split(",") if mounts else []
        for option in set(options).intersection(_LOCAL_LOCKS):
            log.warning(f"{folder} is mounted with {option}, so a trial whose node is cut off may run twice at once.")
