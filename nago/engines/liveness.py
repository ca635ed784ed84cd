"""Tell work that goes on from work that was killed, and so left its notes behind."""

from pathlib import Path

import filelock

from nago import files


def is_locked(folder: Path) -> bool:
    """Whether a process has the folder's lock. Where that cannot be tried, as on a read-only disk, it may have."""
    if not (folder / files.LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / files.LOCK, timeout=0):
            return False
    except OSError:  # A Timeout is one.
        return True


def is_in_use(folder: Path) -> bool:
    """Whether a writer has `folder` and is alive. Only the lock of one that was killed is taken, for a moment."""
    return files.is_held(folder) and is_locked(folder)
