"""The bodies of the fixtures."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from iwarp._blocking.connection import Connection, connect
from iwarp._blocking.listener import listen
from iwarp._errors import Error
from iwarp.testing import Peer

T = TypeVar("T")

_CLOSE_TIMEOUT = 1.0


def pair(options: dict[str, Any], pcap: Path) -> Iterator[tuple[Connection, Connection]]:
    options = {"pcap": pcap, "large_reply": True, **options}  # neither end is siw
    with ExitStack() as stack:
        # The listener closes first, which ends the wait for a client that has failed.
        with ThreadPoolExecutor(1) as pool, listen(**options) as listener:
            accepting = pool.submit(lambda: listener.next_request().accept())
            stack.callback(_close, client := connect(*listener.address, **options))
            stack.callback(_close, server := accepting.result())
        yield client, server


def _close(conn: Connection) -> None:
    with suppress(Error):  # the test may have broken it on purpose
        conn.close(_CLOSE_TIMEOUT)


def peer(host: object, *port: int, **options: Any) -> Peer:
    if isinstance(host, tuple):
        raise TypeError("give the host and the port apart, as in iwarp_peer(*address)")
    opener: Callable[..., Peer] = Peer.connect if isinstance(host, str) else Peer.accept
    return opener(host, *port, **options)


def factory(
    make: Callable[..., AbstractContextManager[T]], pcap: Path
) -> Iterator[Callable[..., T]]:
    """What it makes is recorded, and is closed when the test ends."""
    with ExitStack() as stack:

        def make_one(*arguments: Any, **options: Any) -> T:
            return stack.enter_context(make(*arguments, **{"pcap": pcap, **options}))

        yield make_one
