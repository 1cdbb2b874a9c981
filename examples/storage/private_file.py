"""Where the clients put a copy of a remote disk or file."""

import os
import stat
from typing import BinaryIO


def create(path: str) -> BinaryIO:
    """Like `open(path, "wb")`, but only we can read the file, even if it exists already."""
    try:
        return open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))
    except FileExistsError:
        return open(path, "wb", opener=_take_over)


def _take_over(path: str, flags: int) -> int:
    fd = os.open(path, flags & ~os.O_TRUNC, 0o600)
    try:
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):  # a device keeps its owner and its mode
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{path} belongs to another user, who could read the copy")
            os.fchmod(fd, status.st_mode & stat.S_IRWXU)
            os.ftruncate(fd, 0)
    except OSError:
        os.close(fd)
        raise
    return fd
