"""Joins two queue pairs whose programs use no connection manager, by InfiniBand's rules.

Each direction has a connection of its own, which its requester makes when it first has work. With
one for both, a Send that waited for a receive would hold up the answers to the receiver's own work.
"""

import asyncio
from math import inf

import iwarp.aio as aio
from iwarp._causes import Cause
from iwarp._device.abi import uverbs
from iwarp._device.abi.verbs import Status, rights
from iwarp._device.identity import MAX_READS, host_of
from iwarp._device.network import Arrival
from iwarp._device.numbers import Greeting, port_of
from iwarp._device.verbs import blame
from iwarp._device.verbs.queue_pair import QueuePair
from iwarp._endpoint.engine.results import Completion
from iwarp._endpoint.queues.events import Event, EventKind
from iwarp._errors import Error, Rejected, Terminated

_PSN_MASK, _FOR_EVER = 0xFFFFFF, 7
_LEAST_PATIENCE = 1.0  # with a peer that is not ready, since no process is as prompt as an adapter
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
_FAREWELL = 2.0  # how long a responder that has gone still confirms what it had executed


def _rnr_patience(rnr_retry: int, min_rnr_timer: int) -> float:
    """The timer's codes begin 0.01, 0.02, 0.03, 0.04 and 0.06 ms, and 0 is the longest."""
    code = min_rnr_timer or 32
    pause: float = 1e-5 * 2 ** (code // 2) * (1.5 if code % 2 and code > 1 else 1)
    return inf if rnr_retry >= _FOR_EVER else rnr_retry * pause


class DirectLink:
    def __init__(self, qp: QueuePair) -> None:
        self._qp, self._device, self._attributes = qp, qp.device, dict(qp.attributes)
        path = uverbs.QP_DEST.unpack(qp.attributes["dest"])
        self._host = host_of(path.dgid) if path.is_global else qp.device.host
        self._dest = qp.attributes["dest_qp_num"]
        self._outbound: aio.Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._peer_has_gone = self._is_closed = False
        self._expect()

    # Our responder

    def _expect(self) -> None:
        self._inbound = self._qp.new_connection(self._on_inbound_event, ird=MAX_READS, ord=0)
        self._inbound_ended = asyncio.Event()
        self._qp.responder.attach(self._inbound, inf)
        self.follow_access_flags()
        self._device.numbers.expect(self._qp.number, self._welcome)

    def follow_access_flags(self) -> None:
        self._inbound.allow(**rights(self._qp.attributes.get("qp_access_flags", 0)))

    async def _welcome(self, arrival: Arrival, greeting: Greeting) -> str | None:
        if (arrival.peer[0], greeting.qp_num) != (self._host, self._dest):
            return "that queue pair is connected to another"
        if greeting.psn != self._attributes["rq_psn"] & _PSN_MASK:
            return "our sq_psn is not that queue pair's rq_psn"
        await self._inbound.accept(arrival.request)
        self._device.numbers.expect(self._qp.number, None)
        patience = _rnr_patience(greeting.rnr_retry, self._qp.attributes["min_rnr_timer"])
        self._qp.responder.attach(self._inbound, patience)
        return None

    def _on_inbound_event(self, event: Event) -> None:
        if event.connection is not self._inbound:
            return
        if event.error or (self._is_closed and event.kind is EventKind.RECEIVE_WANTED):
            self._device.deliver_completions()
            self._inbound_ended.set()
        if self._is_closed:
            return
        if event.kind is EventKind.RECEIVE_WANTED:
            self._qp.responder.on_receive_wanted()
        elif (error := event.error) and _fails_responder(error):
            self._qp.fail_with(error)
        elif error:  # a responder never learns what has become of its requester
            self._device.retire(self._inbound)
            self._qp.responder.detach()
            self._expect()

    async def _say_farewell(self, conn: aio.Connection) -> None:
        """Our program may have seen data whose confirming Read is still on its way."""
        try:
            conn.post_send(b"", id=_ignore, signalled=False)
            await asyncio.wait_for(self._inbound_ended.wait(), _FAREWELL)
        except TimeoutError:
            pass
        finally:
            self._device.retire(conn)

    # Our requester

    def connect_for_work(self) -> None:
        if not self._connecting:
            self._connecting = self._device.spawn(self._connect())

    async def _connect(self) -> None:
        qp, loop, pause = self._qp, asyncio.get_running_loop(), _FIRST_PAUSE
        given = qp.attributes
        each = 4.096e-6 * 2 ** given["timeout"] if given["timeout"] else inf
        deadline = loop.time() + max(each * (given["retry_cnt"] + 1), _LEAST_PATIENCE)
        greeting = Greeting(self._dest, qp.number, given["sq_psn"] & _PSN_MASK, given["rnr_retry"])
        while why := await self._try_to_connect(greeting):
            if loop.time() > deadline:
                self._connecting = None
                self._give_up(Status.RETRY_EXC_ERR, why)
                return
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        assert self._outbound
        self._connecting, self._peer_has_gone = None, False
        qp.requester.attach(self._outbound, initiator=True, confirms=True)
        if self._outbound.error:
            self._on_outbound_end(self._outbound.error)
        qp.ring_doorbell()

    async def _try_to_connect(self, greeting: Greeting) -> str | None:
        """Returns why it could not."""
        if not port_of(self._dest):
            return f"no queue pair of ours can have the number {self._dest:#x}"
        options = {
            "ird": 0,
            "ord": MAX_READS,
            "private_data": greeting.pack(),
            "port_mapper": False,
        }
        conn = self._qp.new_connection(self._on_outbound_event, receives="posted", **options)
        conn.allow(remote_read=False, remote_write=False, remote_atomic=False)
        conn.post_recv(bytearray(), id=self._on_farewell)
        try:
            ends = (self._device.host, 0), (self._host, port_of(self._dest))
            await self._device.network.connect(conn, *ends, retries=0)
        except Error as error:
            self._device.retire(conn)
            told = error.private_data.decode("latin-1") if isinstance(error, Rejected) else ""
            return f"queue pair {self._dest:#x} at {self._host} was not reached: {told or error}"
        self._outbound = conn
        return None

    def _on_farewell(self, done: Completion) -> None:
        if done.connection is self._outbound and self._outbound and not done.error:
            self._peer_has_gone = True
            self._outbound.disconnect()  # which still waits for the answers that are owed

    def _on_outbound_event(self, event: Event) -> None:
        if event.error and event.connection is self._outbound:
            self._device.deliver_completions()
            if event.connection is self._outbound:
                self._on_outbound_end(event.error)

    def _on_outbound_end(self, error: Error) -> None:
        assert self._outbound
        requester, status = self._qp.requester, Status.RETRY_EXC_ERR
        self._device.retire(self._outbound)
        self._outbound = None
        requester.detach()
        if isinstance(error, Terminated) and error.sender == "local":
            status = Status.BAD_RESP_ERR
        elif isinstance(error, Terminated):
            status = status if self._peer_has_gone else blame.status_of(error)
            if what := requester.blame(error, status):
                self._qp.fail(f"{what}, since {self._explain(error)}")
                return
        if requester.is_idle:  # as on InfiniBand, only the next work finds that the peer has gone
            self._qp.ring_doorbell()
        else:
            self._give_up(status, self._explain(error))

    def _explain(self, error: Error) -> str:
        gone = f"queue pair {self._dest:#x} at {self._host} has been destroyed, or has failed"
        return gone if self._peer_has_gone else str(error)

    def _give_up(self, status: int, why: str) -> None:
        if what := self._qp.requester.fail_oldest(status):
            self._qp.fail(f"{what}, since {why}")

    # The end

    def drain(self) -> None:
        pass  # the requester starts no more work, and that is all

    def close(self) -> None:
        self._is_closed = True
        self._device.numbers.expect(self._qp.number, None)
        if self._connecting:
            self._connecting.cancel()
        if outbound := self._outbound:
            self._outbound = None
            # Nothing is lost, since all work that has completed has been confirmed.
            outbound.disconnect(abrupt=not self._qp.requester.is_idle)
            self._device.retire(outbound)
        inbound = self._inbound
        if inbound.error or not inbound.peer:
            self._device.retire(inbound)
            return
        inbound.allow(remote_read=False, remote_write=False, remote_atomic=False)
        self._device.spawn(self._say_farewell(inbound))


def _fails_responder(error: Error) -> bool:
    if not isinstance(error, Terminated) or error.sender != "local":
        return False
    return (error.layer, error.etype, error.code) != Cause.NO_BUFFER.value


def _ignore(done: Completion) -> None:
    pass
