"""Joins a queue pair to the connection that an id makes or accepts, by iWARP's rules."""

import asyncio
import errno
from collections.abc import Callable
from typing import Any

import iwarp.aio as aio
from iwarp._addresses import Address, show
from iwarp._device.abi import ucma
from iwarp._device.abi.ucma import CmEvent
from iwarp._device.abi.verbs import State
from iwarp._device.device import Device
from iwarp._device.files import refusal, require
from iwarp._device.verbs import blame
from iwarp._device.verbs.queue_pair import QueuePair
from iwarp._endpoint.queues.events import Event, EventKind
from iwarp._errors import Closed, Error, Rejected, Terminated, Timeout, Unreachable

# iWARP gives a Send no second chance. But programs that are written for faster devices outrun
# their own receives here, so one may wait this long.
_PATIENCE = 1.0
_RETRIES = 3  # since some programs connect a moment before their server listens


def conn_param(device: Device, private_data: bytes, ird: int | None, ord: int | None) -> bytes:
    """What the peer sent during set-up, as it bears on our side."""
    if len(private_data) > ucma.MAX_PRIVATE_DATA:
        device.say_once(
            f"a peer sent {len(private_data)} octets of private data,"
            f" and librdmacm takes only the first {ucma.MAX_PRIVATE_DATA}"
        )
    return ucma.CONN_PARAM.pack(
        private_data=private_data,
        private_data_len=min(len(private_data), ucma.MAX_PRIVATE_DATA),
        responder_resources=device.max_ird if ord is None else min(ord, device.max_ird),
        initiator_depth=device.max_ord if ird is None else min(ird, device.max_ord),
        valid=True,
    )


class ManagedLink:
    def __init__(
        self, device: Device, param: Any, ack_timeout: int, report: Callable[..., None]
    ) -> None:
        qp = device.numbers.owners.get(param.qp_num)
        if not isinstance(qp, QueuePair):
            raise refusal(errno.EINVAL)
        require(not qp.link and qp.state is not State.ERR)
        qp.attributes["timeout"] = ack_timeout
        self._device, self._qp, self._report = device, qp, report
        self._conn = qp.new_connection(
            self._on_event,
            ird=min(param.responder_resources, device.max_ird),
            ord=min(param.initiator_depth, device.max_ord),
            private_data=param.private_data[: param.private_data_len],
            send_first=True,
        )
        self._connecting: asyncio.Task[None] | None = None
        self._is_established = self._is_passive = self._has_ended = False

    @property
    def _is_attached(self) -> bool:
        return self._qp.link is self

    def _attach(self) -> None:
        self._qp.link = self
        self._qp.responder.attach(self._conn, _PATIENCE)

    def _start(self) -> None:
        self._qp.requester.attach(self._conn, initiator=not self._is_passive, confirms=False)
        self._qp.enter(State.RTS)

    # Set-up

    def connect(self, source: Address, target: Address) -> None:
        self._attach()
        self._connecting = self._device.spawn(self._connect(source, target))

    async def _connect(self, source: Address, target: Address) -> None:
        try:
            await self._device.network.connect(self._conn, source, target, _RETRIES)
        except Error as error:
            self._connecting = None
            self._device.say(f"no connection to {show(target)}: {error}")
            self._fail_set_up(error)
            return
        self._on_established()

    async def accept(self, request: aio.Request) -> None:
        """The queue pair starts now, so that the program may post before the RTR has come."""
        self._is_passive = True
        await self._conn.accept(request)
        self._attach()
        self._start()

    def _on_established(self) -> None:
        self._connecting = None  # its task may have yet to wake, but there is nothing to cancel
        if self._is_established or self._has_ended:
            return
        self._is_established, agreed = True, self._conn.negotiated
        if self._is_attached and not self._is_passive:
            self._start()
        private_data = b"" if self._is_passive else agreed.private_data
        self._report(
            CmEvent.ESTABLISHED, 0, conn_param(self._device, private_data, agreed.ord, agreed.ird)
        )

    def _fail_set_up(self, error: Error) -> None:
        self._has_ended, param = True, b""
        if self._is_attached and self._is_passive:
            self._qp.fail(str(error))
        elif self._is_attached:  # the program may try again with another id
            self._qp.link = None
            self._qp.responder.detach()
        self._device.retire(self._conn)
        if isinstance(error, Rejected):
            param = conn_param(self._device, error.private_data, error.ird, error.ord)
        if isinstance(error, Timeout):
            self._report(CmEvent.UNREACHABLE, -errno.ETIMEDOUT)
        elif isinstance(error, Rejected | Unreachable):
            self._report(CmEvent.REJECTED, -errno.ECONNREFUSED, param)
        else:
            self._report(CmEvent.CONNECT_ERROR, -errno.ECONNRESET)

    # The connection's life

    def _on_event(self, event: Event) -> None:
        if event.kind is EventKind.ESTABLISHED:
            self._on_established()
        elif event.kind is EventKind.RECEIVE_WANTED and self._is_attached:
            self._qp.responder.on_receive_wanted()
        elif event.error and not self._has_ended:
            if self._is_established:
                self._on_end(event.error)
            elif self._is_passive:
                self._fail_set_up(event.error)

    def _on_end(self, error: Error) -> None:
        self._has_ended = True
        self._device.deliver_completions()
        if self._is_attached:
            self._end_queue_pair(error)
        self._report(CmEvent.DISCONNECTED)

    def _end_queue_pair(self, error: Error) -> None:
        qp, what = self._qp, None
        if isinstance(error, Terminated) and error.sender == "peer":
            what = qp.requester.blame(error, blame.status_of(error))
        if what:
            qp.fail(f"{what}, since {error}")
        elif isinstance(error, Closed):
            qp.enter(State.ERR)
        else:
            qp.fail_with(error)

    def connect_for_work(self) -> None:
        pass  # work waits until the connection is established

    def drain(self) -> None:
        """On iWARP, that begins an orderly close."""
        if self._connecting:
            self.abandon()
        else:
            self._conn.disconnect()
            self._device.spawn(self._finish())

    async def _finish(self) -> None:
        """The endpoint reports no end to a side that closes before the RTR has come."""
        await self._device.close_connection(self._conn)
        if self._is_passive and not self._has_ended and (error := self._conn.error):
            self._on_established()
            self._on_end(error)

    def abandon(self) -> None:
        if self._is_attached:
            self._qp.enter(State.ERR)

    def close(self) -> None:
        """Its queue pair has let go of it."""
        if self._connecting:
            self._connecting.cancel()
            self._has_ended = True
            self._report(CmEvent.CONNECT_ERROR, -errno.ECONNABORTED)
        self._device.retire(self._conn)
        if self._is_passive and not (self._is_established or self._has_ended):
            self._device.spawn(self._finish())
