"""What a call returned for reaches its peer even if the program exits, or its event loop ends.

The kernel would go on sending from a closed socket, but only until the peer sends anything.
"""

import atexit
import sys
import threading
import time
from typing import Protocol

from iwarp._addresses import show
from iwarp._endpoint.options import Settings
from iwarp._endpoint.runtime.loop import EventLoop, now
from iwarp._endpoint.transport.transport import Transport
from iwarp._forks import after_fork

_INTERVAL = 0.002


class Open(Protocol):
    """An established connection whose socket is open. Its methods take its lock."""

    transport: Transport
    settings: Settings

    def abandon(self) -> None:
        """Begins an orderly close, with nobody to wait for it."""

    def turn(self) -> None:
        """Does what its event loop would, if that were running."""


_open: dict[EventLoop, set[Open]] = {}
after_fork(_open.clear)


def add(connection: Open) -> None:
    util = sys.modules.get("multiprocessing.util")
    if not _open and util and util.process.parent_process():
        util.Finalize(None, _deliver_last, exitpriority=0)  # its children end without `atexit`
    _open.setdefault(connection.transport.loop, set()).add(connection)


def _deliver_last() -> None:
    """Such a child may wait for its threads only after this, and they may still send."""

    def others() -> list[threading.Thread]:
        everyone = [each for each in threading.enumerate() if each.is_alive() and not each.daemon]
        return [each for each in everyone if each.name != "iwarp-exit"]

    def deliver_after_them() -> None:
        while running := others():
            running[0].join()
        deliver_all()

    if set(others()) <= {threading.current_thread()}:  # as always from Python 3.13 on
        deliver_all()
    else:
        threading.Thread(target=deliver_after_them, name="iwarp-exit", daemon=False).start()


def remove(connection: Open) -> None:
    _open.get(connection.transport.loop, set()).discard(connection)


def owed(transport: Transport) -> str | None:
    """What could be lost if the socket were closed now. This needs the connection's lock."""
    if not (transport.sock and transport.stream):
        return None
    engine = transport.engine
    is_stuck = engine.writing or engine.holding
    if transport.delivery.has_buffered_send or (engine.posted and is_stuck):
        return "some messages were not sent"
    if missing := transport.undelivered:
        return f"the peer has not taken the last {missing} octets"
    if transport.stream.waking_peer and engine.spoken:  # siw must read even the RTR
        return "the peer has not shown that it is reading"
    return None


def sweep() -> None:
    """Closes the connections of event loops that have closed, once they have nothing to deliver."""
    for loop, connections in list(_open.items()):
        if loop.is_closed:
            for connection in list(connections):
                connection.abandon()
                connection.turn()
            if not connections:
                _open.pop(loop, None)


def _owed_by(connection: Open) -> str | None:
    with connection.transport.waitq.lock:
        return owed(connection.transport)


def deliver_all() -> None:
    """Waits, each for its own `timeout`, for the few that owe something. The rest just end."""
    everyone = [each for connections in list(_open.values()) for each in list(connections)]
    waiting, start = [each for each in everyone if _owed_by(each)], now()
    for connection in waiting:
        loop = connection.transport.loop
        if loop.is_running:
            loop.call_soon(connection.abandon)
        else:
            connection.abandon()
    while waiting:
        time.sleep(_INTERVAL)
        waiting = [each for each in waiting if not _is_settled(each, now() - start)]


def _is_settled(connection: Open, waited: float) -> bool:
    transport, timeout = connection.transport, connection.settings.timeout
    if not transport.loop.is_running:
        connection.turn()
    loss: object = _owed_by(connection)
    if loss and waited < timeout:
        return False
    engine = transport.engine
    if loss and not (engine.work_end or engine.posted or transport.delivery.has_buffered_send):
        loss = None  # it is only the RTR
    elif loss:
        loss = f"{loss} after {timeout:g} s"
    else:
        transport.delivery.be_late(None)
        loss = transport.delivery.unreported_loss(transport.error, transport.delivery.reported)
    if loss and sys.stderr:
        peer = show(transport.peer) if transport.peer else "its peer"
        print(f"iwarp: at exit, not all may have reached {peer}: {loss}", file=sys.stderr)
    remove(connection)
    return True


class _AfterExitHandlers:
    """Handlers that were registered before ours run after it, and may still send, as `logging`'s
    does. Python lets go of them all once the last has run, while its threads still work."""

    _is_exiting = False  # `atexit` can also be cleared, as `multiprocessing` does in a child

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            deliver_all()


atexit.register(_AfterExitHandlers())
