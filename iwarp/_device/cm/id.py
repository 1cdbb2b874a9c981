"""An `rdma_cm_id`: an address, and then a listener or one end of a connection."""

import errno
import itertools
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from iwarp._addresses import show
from iwarp._device.abi import ucma
from iwarp._device.abi.ucma import CmEvent
from iwarp._device.cm.link import ManagedLink, conn_param
from iwarp._device.cm.port import Port, SocketAddress, in_full, is_wildcard, route
from iwarp._device.device import Device
from iwarp._device.files import refusal, require
from iwarp._device.network import Arrival, Listening
from iwarp._errors import Error
from iwarp._sockets import short

_BACKLOG = 1024  # of requests that the program has not read, whatever it asks for

_numbers = itertools.count(1)


class Event(NamedTuple):
    owner: "CmId"  # against which it is counted: for a request, that is the listener
    id: "CmId"
    kind: CmEvent
    status: int
    conn_param: bytes


class Channel(Protocol):
    def put(self, event: Event) -> None: ...
    def take_events_of(self, id: "CmId") -> list[Event]: ...


class CmId:
    def __init__(self, device: Device, channel: Channel, uid: int) -> None:
        self._device, self.channel, self.uid = device, channel, uid
        self.number, self.reported = next(_numbers), 0
        self._requests = 0
        self.port = Port()
        self.ack_timeout = 0  # the queue pair shows it, though TCP keeps its own time
        self.local: SocketAddress | None = None
        self.peer: SocketAddress | None = None
        self._has_route = self._is_destroyed = False
        self._listener: Listening | None = None
        self._arrival: Arrival | None = None  # until it is answered
        self._link: ManagedLink | None = None
        device.cm_ids[self.number] = self

    @property
    def has_device(self) -> bool:
        return bool(self.local and not is_wildcard(self.local))

    def _report(self, kind: CmEvent, status: int = 0, conn_param: bytes = b"") -> None:
        if not self._is_destroyed:
            self.channel.put(Event(self, self, kind, status, conn_param))

    # Addresses

    def bind(self, address: SocketAddress) -> None:
        require(not self.local)
        others = [id.port for id in self._device.cm_ids.values()] if address[1] else []
        self.port.bind(address, others)
        self.local = self.port.address

    def resolve(self, source: SocketAddress | None, target: SocketAddress) -> None:
        require(not (self.peer or self._listener))
        if source and not self.local:
            self.bind(source)
        require(not self.local or len(self.local) == len(target))
        try:
            ours, theirs = route(target)
        except OSError as error:
            self._device.say(f"there is no route to {target[0]}: {error.strerror}")
            self._report(CmEvent.ADDR_ERROR, -(error.errno or errno.ENETUNREACH))
            return
        if not self.local:
            self.bind(ours)
        elif is_wildcard(self.local):
            self.local = ours[0], self.local[1], *ours[2:]
        self.peer = theirs
        self._report(CmEvent.ADDR_RESOLVED)

    def resolve_route(self) -> None:
        require(self.peer and self.port.address and not self._has_route)
        self._has_route = True
        self._report(CmEvent.ROUTE_RESOLVED)

    # The active side

    def connect(self, param: Any) -> None:
        require(self._has_route and not self._link)
        assert self.local
        assert self.peer
        require(self.peer[1])
        self._link = ManagedLink(self._device, param, self.ack_timeout, self._report)
        self._link.connect(short(self.local), short(self.peer))

    # The passive side

    async def listen(self) -> None:
        require(not self.peer)
        if not self.local:
            self.bind(("0.0.0.0", 0))
        if self.port.sock:  # or else it is listening already
            self._listener = await self._device.network.listen(self.port.listen(), self._on_arrival)

    async def _on_arrival(self, arrival: Arrival) -> None:
        request, id = arrival.request, CmId(self._device, self.channel, 0)
        id._arrival, id.local, id.peer = arrival, in_full(arrival.local), in_full(arrival.peer)
        if self._is_destroyed or self._requests - self.reported >= _BACKLOG:
            await id.destroy()
            return
        self._requests += 1
        param = conn_param(self._device, request.private_data, request.ird, request.ord)
        self.channel.put(Event(self, id, CmEvent.CONNECT_REQUEST, 0, param))

    async def accept(self, uid: int, param: Any) -> None:
        if not (arrival := self._arrival):
            raise refusal(errno.EINVAL)
        self.uid, link = uid, ManagedLink(self._device, param, self.ack_timeout, self._report)
        try:
            await link.accept(arrival.request)
        except (Error, ValueError) as error:
            self._device.say(f"the request from {show(arrival.peer)} was not accepted: {error}")
            raise refusal(
                errno.EINVAL if isinstance(error, ValueError) else errno.ECONNRESET
            ) from None
        self._arrival, self._link = None, link

    async def reject(self, private_data: bytes) -> None:
        if not (arrival := self._arrival):
            raise refusal(errno.EINVAL)
        try:
            with suppress(Error):  # it has timed out, and so has been rejected
                await arrival.request.reject(private_data[: ucma.MAX_PRIVATE_DATA])
        except ValueError as error:
            self._device.say(f"the request from {show(arrival.peer)} was not rejected: {error}")
            raise refusal(errno.EINVAL) from None
        self._arrival = None

    # The end

    def disconnect(self) -> None:
        if not self._link:
            raise refusal(errno.EINVAL)
        self._link.drain()

    async def destroy(self) -> None:
        if self._is_destroyed:
            return
        self._is_destroyed = True
        del self._device.cm_ids[self.number]
        self.port.close()
        if self._link:
            self._link.abandon()
        if self._arrival:
            await self.reject(b"")
        for event in self.channel.take_events_of(self):
            await event.id.destroy()  # a request that the program has not seen
        if self._listener:
            await self._listener.close()
