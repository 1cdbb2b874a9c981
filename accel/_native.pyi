from typing import Any

from iwarp._arguments import Buffer
from iwarp.accel._python import crc32c as crc32c
from iwarp.accel._python import frame as frame
from iwarp.accel._python import gather as gather
from iwarp.accel._python import place as place
from iwarp.accel._python import scan as scan

def kernels() -> list[str]: ...
def use(name: str, /) -> None: ...

# The rest is the C engine, which only Linux has. iwarp/_endpoint/engine/ describes its classes.
Engine: Any
Completions: Any
Receives: Any
Budget: Any

def register(
    domain: int,
    stream: int,
    stag: int,
    read: int,
    write: int,
    atomic: int,
    offset: int,
    view: Buffer,
    fd: int = -1,
    position: int = 0,
    length: int = 0,
) -> object:
    """Opens `view`, or else part of a file, until the result is deregistered or dropped."""

def deregister(region: object, /) -> None:
    """Returns once no thread is using the memory."""

def is_valid(region: object, /) -> bool:
    """False once it is deregistered, or a peer has invalidated it."""

def compare_swap(region: object, at: int, expected: int, desired: int, /) -> bool:
    """Stores 64 bits if they are as expected, in turn with the engine's atomics."""

def start_thread() -> int:
    """Starts the progress thread, unless it is running. One thread at a time may call this.

    Returns a descriptor that is readable until `next_reported` has given None.
    """

def next_reported() -> Any:
    """An engine whose news nobody has attended to, or None."""
