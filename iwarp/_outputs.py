"""The rule for every file that iwarp writes.

An output replaces only an empty file, or one of its own kind. An output that holds payloads is
for its owner alone. Links are followed, and a file is rewritten in place.
"""

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import iwarp._pcap_format as pcap_format
import iwarp._sockets as sockets

_HEAD = 1024  # octets, which are enough to tell a file's kind
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class Kind(NamedTuple):
    name: str
    start: re.Pattern[bytes]  # how a file of this kind begins
    streams: bool = False  # whether it may go to a pipe, a terminal or /dev/null


def _capture_start() -> re.Pattern[bytes]:
    numbers = pcap_format.MICROSECONDS, pcap_format.NANOSECONDS, pcap_format.KUZNETSOV
    magics = [number.to_bytes(4, order) for number in numbers for order in ("little", "big")]
    alternatives = map(re.escape, [*magics, pcap_format.PCAPNG_MAGIC])
    return re.compile(b"|".join(alternatives))


CAPTURE = Kind("a pcap or pcapng capture", _capture_start())
PAGE = Kind("an HTML page", re.compile(rb"\s*<(!doctype\s+)?html[\s>]", re.I), streams=True)
JUNIT = Kind("a JUnit report", re.compile(rb"(<\?xml[^>]*>)?\s*<testsuites?[\s/>]"), streams=True)


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Raises an `OSError` as the caller's mistake: "cannot `action`: why"."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot {action}: {sockets.reason(error)}") from None


class Output:
    """A path to write to. Its methods raise `OSError` for a file that the rule protects."""

    def __init__(self, path: str | os.PathLike[str], kind: Kind, *, private: bool) -> None:
        self.path, self._kind = os.fspath(path), kind
        self._private = private
        self._created: tuple[int, int] | None = None  # the owner and mode of the file we made

    @property
    def is_stream(self) -> bool:
        try:
            return _is_stream(os.stat(self.path))
        except OSError:
            return False

    def check(self) -> None:
        """Finds out, before the work, whether `open` would refuse. It changes nothing."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            if not os.path.basename(self.path):  # "" and "missing/" can name no file
                raise
            _check_folder(os.path.dirname(os.path.realpath(self.path)))
            return
        self._check_status(status)
        if not _is_stream(status):
            with io.FileIO(self.path, "r+") as file:
                self._check_contents(file)
        elif not os.access(self.path, os.W_OK):  # opening a FIFO would wake its reader
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def open(self, *, replace: bool = True) -> io.FileIO:
        """Opens the file for appending, and with `replace` empties it."""
        with suppress(FileExistsError):
            file = io.FileIO(self.path, "a", opener=self._create)
            status = os.fstat(file.fileno())
            self._created = status.st_uid, status.st_mode
            return file
        self.check()
        file = io.FileIO(self.path, "a" if self.is_stream else "a+", opener=self._open)
        try:
            self._take_over(file, replace)
        except OSError:
            file.close()
            raise
        return file

    def _create(self, path: str, flags: int) -> int:
        return self._open(path, flags | os.O_EXCL)

    def _open(self, path: str, flags: int) -> int:
        return os.open(path, flags, 0o600 if self._private else 0o666)

    def _take_over(self, file: io.FileIO, replace: bool) -> None:
        """Checks what was really opened, since the name may have changed hands after `check`."""
        status = os.fstat(file.fileno())
        self._check_status(status)
        if _is_stream(status):
            return
        self._check_contents(file)
        if self._must_guard(status) and status.st_mode & _OTHERS:
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode) & ~_OTHERS)
        if replace:
            file.truncate(0)
        file.seek(0, os.SEEK_END)

    def _check_status(self, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if stat.S_ISREG(status.st_mode):
            if _is_printed_to(status):
                raise OSError("standard output or standard error goes to that file too")
        elif not (self._kind.streams and _is_stream(status)):
            raise OSError("it is not a regular file")
        elif stat.S_ISCHR(status.st_mode) or _is_printed_to(status):
            return  # root owns /dev/null, and under sudo our own pipe is the caller's
        if self._must_guard(status) and status.st_uid != os.geteuid():
            raise OSError("it belongs to another user, who could read the payloads")

    def _check_contents(self, file: io.FileIO) -> None:
        file.seek(0)
        head = file.read(_HEAD)
        if head and not self._kind.start.match(head):
            raise OSError(f"it exists already, and is not {self._kind.name}")

    def _must_guard(self, status: os.stat_result) -> bool:
        """Windows has no such owners. FAT, or NFS for root, imposes its own on a file we make."""
        is_as_created = (status.st_uid, status.st_mode) == self._created
        return self._private and hasattr(os, "geteuid") and not is_as_created


def _is_stream(status: os.stat_result) -> bool:
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode)


def _is_printed_to(status: os.stat_result) -> bool:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # it may be None, closed or no file
            if os.path.samestat(status, os.fstat(stream.fileno())):
                return True
    return False


def _check_folder(folder: str) -> None:
    import tempfile  # only here, since it is slow to import

    tempfile.TemporaryFile(dir=folder).close()
