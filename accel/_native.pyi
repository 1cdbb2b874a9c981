from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from iwarp._arguments import Buffer
from iwarp.accel._python import crc32c as crc32c
from iwarp.accel._python import frame as frame
from iwarp.accel._python import gather as gather
from iwarp.accel._python import place as place
from iwarp.accel._python import scan as scan

def kernels() -> list[str]: ...
def use(name: str, /) -> None: ...

# The rest is the fast path, which only Linux has. rdmap/_entries.py describes an entry.
_Entry: TypeAlias = tuple[Any, ...]

def register(domain: int, stream: int, stag: int, rights: int, offset: int, view: Buffer) -> object:
    """Opens memory to the fast path until the result is deregistered or dropped."""

def deregister(region: object, /) -> None:
    """Returns once no thread is using the memory."""

def is_valid(region: object, /) -> bool:
    """False once it is deregistered, or a peer has invalidated it."""

def start_thread() -> None:
    """Starts the progress thread, unless it is running."""

class FastPath:
    """A queue pair. One that is never lent can be a queue of posted receives for others.

    A deadline is on the clock of `time.monotonic`, and 0 means not to wait at all.
    """

    def lend(
        self,
        fd: int,
        receives: object,
        numbers: bytes,
        unread: bytes,
        unsent: bytes,
        entries: Iterable[_Entry],
    ) -> None: ...
    def reclaim(self, into: list[_Entry], /) -> None:
        """Appends every entry, and then (numbers, unread, unsent) if it was lent."""

    def progress(
        self, into: list[_Entry], read: int, new: Iterable[_Entry], held: int, wanted: int
    ) -> int:
        """Never waits. Appends the entries that are done, and returns the status.

        Those that are unsignalled are only counted in the status. `held` and `wanted` are as in
        the numbers.
        """

    def numbers(self) -> bytes: ...
    def wait(self, wake_fd: int, deadline: float, /) -> None:
        """Serves the socket until there is news. With a `wake_fd` of -1, it gives up early.

        With a deadline of -1, it only gives the socket back to the progress thread.
        """

    def call(self, entry: _Entry, deadline: float, /) -> bytes | int | None:
        """Does the work, and returns the octets collected or else the length.

        Returns None if it is not lent, and False if the work goes on after a brief wait.
        """

    def take(self, deadline: float, into: Buffer = ..., /) -> _Entry | Literal[False] | None:
        """The oldest unread Send, if one comes in a brief wait; False if it does not fit.

        After None, the next Send goes on arriving in `into` until another call. `into` stays pinned
        until it is passed again: with a deadline of -1, which does nothing else, or in a call that
        finds a Send.
        """

    def extend(self, receives: Iterable[_Entry], /) -> None: ...
    def popleft(self) -> _Entry: ...
    def __len__(self) -> int: ...
