"""The relay's TCP connection to the responder, by way of its host's port mapper if need be."""

import errno
import os
import selectors
import socket
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Any

import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._mapper_query import Query
from iwarp._pcap.writer import Recording

_UNDER_WAY = 0, errno.EINPROGRESS, errno.EWOULDBLOCK


class Stopped(Exception):
    """The relay was closed during a wait."""


@dataclass(frozen=True)
class Route:
    """What all of a relay's connections share."""

    target: Address
    resolved: Sequence[sockets.AddressInfo]
    timeout: float
    pcap: Recording | None
    stop: socket.socket  # readable once the relay closes
    port_mapper: bool


def connect(route: Route) -> tuple[socket.socket, Any]:
    """Returns the socket, and the address that it is connected to."""
    failures = []
    for family, _, _, _, address in route.resolved:
        try:
            with socket.socket(family) as attempt:
                return _reach(route, attempt, address)
        except OSError as error:
            failures.append(error)
    for (family, _, _, _, address), failure in zip(route.resolved, failures, strict=True):
        is_refused = isinstance(failure, ConnectionRefusedError)
        if is_refused and (mapped := connect_mapped(route, family, address)):
            return mapped
    raise failures[0]


def connect_mapped(
    route: Route,
    family: int,
    named: Any,
    *,
    source: Any = None,
    silent: socket.socket | None = None,
) -> tuple[socket.socket, Any] | None:
    """As `connect`, to the port that the mapper gives. None if it gives no other, or if the
    `silent` connection to `named` has input first."""
    if not route.port_mapper:
        return None
    with socket.socket(family) as attempt:
        if source:
            attempt.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            attempt.bind(source)
        query, others = Query(attempt, named), [silent] if silent else []
        with closing(query.waits(route.timeout)) as waits:
            for asking, deadline in waits:
                _wait(route, [asking, *others], selectors.EVENT_READ, deadline - monotonic())
                if silent and sockets.has_input(silent):
                    return None
        if not (moved_to := query.moved_to):
            return None
        if route.pcap:
            route.pcap.add_datagrams(query.datagrams)
        return _reach(route, attempt, moved_to)


def _reach(route: Route, attempt: socket.socket, address: Any) -> tuple[socket.socket, Any]:
    attempt.setblocking(False)
    if (code := attempt.connect_ex(address)) in _UNDER_WAY:
        in_time = _wait(route, [attempt], selectors.EVENT_WRITE, route.timeout)
        code = (
            attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if in_time else errno.ETIMEDOUT
        )
    if code:
        raise OSError(code, os.strerror(code))
    return socket.socket(fileno=attempt.detach()), address


def _wait(route: Route, socks: list[socket.socket], events: int, timeout: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(route.stop, selectors.EVENT_READ)
        for sock in socks:
            selector.register(sock, events)
        ready = [key.fileobj for key, _ in selector.select(min(timeout, 1e6))]
    if route.stop in ready:
        raise Stopped
    return bool(ready)
