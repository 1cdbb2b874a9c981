"""/dev/infiniband/rdma_cm: each open of it is an event channel, with the ids that report there."""

import asyncio
import errno
import socket
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from iwarp._device import identity
from iwarp._device.abi import ucma, uverbs
from iwarp._device.abi.ucma import Command
from iwarp._device.abi.verbs import Access, Attr, State
from iwarp._device.cm.id import CmId, Event
from iwarp._device.device import Device
from iwarp._device.files import Call, File, Reply, refusal, require
from iwarp._device.process import Process

_MULTICAST = Command.JOIN_IP_MCAST, Command.JOIN_MCAST, Command.LEAVE_MCAST
_ALL_REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


class EventChannel(File):
    """A command's method has its name, after `_`."""

    def __init__(
        self, sock: socket.socket, on_close: Callable[[File], None], device: Device
    ) -> None:
        super().__init__(sock, on_close)
        self._device = device
        self._events: deque[Event] = deque()

    def write(self, call: Call) -> None:
        def answer(task: asyncio.Task[Reply]) -> None:
            self.answer(call, task.result)

        self._device.spawn(self._execute(call)).add_done_callback(answer)

    async def _execute(self, call: Call) -> Reply:
        header = ucma.HEADER.unpack(call.data)
        if header.cmd in _MULTICAST:
            raise self._device.lacks("multicast")
        require(header.cmd in list(Command), errno.ENOSYS)
        method = getattr(self, f"_{Command(header.cmd).name.lower()}")
        reply = await method(call.data[ucma.HEADER.size :], call.process) or Reply()
        return Reply(reply.response[: header.out], reply.address)

    def has_event(self) -> bool:
        return bool(self._events)

    def put(self, event: Event) -> None:
        self._events.append(event)
        self.make_readable()

    def take_events_of(self, id: CmId) -> list[Event]:
        taken = [event for event in self._events if event.owner is id]
        if taken:
            self._events = deque(event for event in self._events if event.owner is not id)
        return taken

    def release(self) -> None:
        self._device.spawn(self._destroy_all())  # after the commands that are still to run

    async def _destroy_all(self) -> None:
        ids = [id for id in self._device.cm_ids.values() if id.channel is self]
        await asyncio.gather(*(id.destroy() for id in ids))

    def _find(self, number: int) -> CmId:
        if not isinstance(id := self._device.cm_ids.get(number), CmId):
            raise refusal(errno.ENOENT)
        return id

    # Ids and events

    async def _create_id(self, body: bytes, process: Process) -> Reply:
        wanted = ucma.CREATE_ID.unpack(body)
        require(wanted.ps != ucma.PS_IB)  # librdmacm asks, and then keeps to the commands for IP
        if wanted.ps != ucma.PS_TCP:
            raise self._device.lacks("datagrams or unreliable queue pairs")
        id = CmId(self._device, self, wanted.uid)
        return Reply(ucma.CREATE_ID_RESP.pack(id=id.number), wanted.response)

    async def _destroy_id(self, body: bytes, process: Process) -> Reply:
        wanted = ucma.DESTROY_ID.unpack(body)
        await (id := self._find(wanted.id)).destroy()
        return Reply(ucma.DESTROY_ID_RESP.pack(events_reported=id.reported), wanted.response)

    async def _migrate_id(self, body: bytes, process: Process) -> Reply:
        wanted = ucma.MIGRATE_ID.unpack(body)
        id = self._find(wanted.id)
        events, id.channel = id.channel.take_events_of(id), self
        for event in events:
            event.id.channel = self
            self.put(event)
        return Reply(ucma.MIGRATE_RESP.pack(events_reported=id.reported), wanted.response)

    async def _get_event(self, body: bytes, process: Process) -> Reply:
        address = ucma.GET_EVENT.unpack(body).response
        require(self._events, errno.EAGAIN)
        owner, id, kind, status, conn_param = self._events.popleft()
        owner.reported += 1
        fields = {"uid": owner.uid, "id": id.number, "event": kind, "status": status}
        return Reply(ucma.EVENT_RESP.pack(**fields, conn=conn_param), address)

    async def _set_option(self, body: bytes, process: Process) -> None:
        """An address can always be used again, and the type of service is ignored."""
        wanted = ucma.SET_OPTION.unpack(body)
        id = self._find(wanted.id)
        require(wanted.level == ucma.OPTION_ID, errno.ENOSYS)
        if wanted.optname == ucma.OPTION_ID_AFONLY:
            id.port.v6_only = bool(int.from_bytes(process.read(wanted.optval, 4), sys.byteorder))
        elif wanted.optname == ucma.OPTION_ID_ACK_TIMEOUT:
            [id.ack_timeout] = process.read(wanted.optval, 1)

    async def _notify(self, body: bytes, process: Process) -> None:
        self._find(ucma.NOTIFY.unpack(body).id)  # only InfiniBand has a use for it

    # Addresses

    async def _bind_ip(self, body: bytes, process: Process) -> None:
        wanted = ucma.BIND_IP.unpack(body)
        self._find(wanted.id).bind(_address(wanted.addr))

    async def _resolve_ip(self, body: bytes, process: Process) -> None:
        wanted = ucma.RESOLVE_IP.unpack(body)
        source = ucma.unpack_address(wanted.src_addr)
        self._find(wanted.id).resolve(source, _address(wanted.dst_addr))

    async def _resolve_route(self, body: bytes, process: Process) -> None:
        self._find(ucma.RESOLVE_ROUTE.unpack(body).id).resolve_route()

    async def _query_route(self, body: bytes, process: Process) -> Reply:
        wanted = ucma.QUERY.unpack(body)
        id = self._find(wanted.id)
        response = ucma.QUERY_ROUTE_RESP.pack(
            node_guid=identity.GUID if id.has_device else b"",
            port_num=identity.PORT if id.has_device else 0,
            ib_route=ucma.PATH.pack(sgid=identity.gid_of(self._device.host), pkey=0xFFFF),
            src_addr=ucma.pack_address(id.local),
            dst_addr=ucma.pack_address(id.peer),
        )
        return Reply(response, wanted.response)

    # Connections

    async def _init_qp_attr(self, body: bytes, process: Process) -> Reply:
        wanted = ucma.INIT_QP_ATTR.unpack(body)
        require(self._find(wanted.id).has_device)
        mask = {
            State.INIT: Attr.STATE | Attr.ACCESS_FLAGS | Attr.PKEY_INDEX | Attr.PORT,
            State.RTR: Attr.STATE,
            State.RTS: Attr.STATE,
        }.get(wanted.qp_state)
        require(mask)
        response = uverbs.QP_ATTR.pack(
            qp_attr_mask=mask,
            qp_state=wanted.qp_state,
            qp_access_flags=_ALL_REMOTE,
            port_num=identity.PORT,
        )
        return Reply(response, wanted.response)

    async def _connect(self, body: bytes, process: Process) -> None:
        wanted = ucma.CONNECT.unpack(body)
        self._find(wanted.id).connect(ucma.CONN_PARAM.unpack(wanted.conn_param))

    async def _listen(self, body: bytes, process: Process) -> None:
        await self._find(ucma.LISTEN.unpack(body).id).listen()

    async def _accept(self, body: bytes, process: Process) -> None:
        wanted = ucma.ACCEPT.unpack(body)
        await self._find(wanted.id).accept(wanted.uid, ucma.CONN_PARAM.unpack(wanted.conn_param))

    async def _reject(self, body: bytes, process: Process) -> None:
        wanted = ucma.REJECT.unpack(body)
        await self._find(wanted.id).reject(wanted.private_data[: wanted.private_data_len])

    async def _disconnect(self, body: bytes, process: Process) -> None:
        self._find(ucma.DISCONNECT.unpack(body).id).disconnect()


def _address(sockaddr: bytes) -> tuple[Any, ...]:
    if not (address := ucma.unpack_address(sockaddr)):
        raise refusal(errno.EAFNOSUPPORT)
    return address
