"""`serve` in both front ends: handlers that raise, gates, and draining."""

import asyncio
import threading

import pytest

import iwarp
from iwarp import aio
from iwarp._endpoint.cm import listener, request
from tests import wire
from tests.endpoint import fronts
from tests.endpoint.delivering import HUGE, MESSAGES, linux_only, narrow_model, narrow_port, whole
from tests.endpoint.test_aio import in_a_loop
from tests.peer import wait_until


@pytest.fixture(autouse=True)
def short_second_chance(monkeypatch):
    monkeypatch.setattr(request, "_SECOND_CHANCE", 0.01)


@pytest.fixture
def serve(api, rig):
    """Takes blocking handlers. Under asyncio, coroutines stand in for them."""

    def serve(handler, gate=None, **options):
        def on_event(event):
            if event.kind is iwarp.EventKind.REQUEST:
                gate(api.wrap(event.request))

        def adapted(function):
            async def awaiting(argument):
                await asyncio.wrap_future(rig.later(function, api.wrap(argument)))

            return awaiting if isinstance(api, fronts.Asyncio) else function

        if gate:
            options["on_event"] = adapted(on_event)
        return rig.keep(api.serve(adapted(handler), **options))

    return serve


def connect(rig, server, **options):
    return rig.keep(iwarp.connect(*server.address, **options))


def greet(conn):
    conn.send(b"secret")


def logged(faults):
    wait_until(lambda: faults)
    kinds = [record.exc_info[0] for record in faults]
    faults.clear()
    return kinds


# A handler that raises


@pytest.mark.parametrize("rtr", ["send", "write", "read", None])
@pytest.mark.parametrize("verb", ["send", "post_send", "nothing"])
def test_the_client_of_a_handler_that_raises_gets_all_and_then_an_error(
    rig, serve, faults, verb, rtr
):
    chunks = [] if verb == "nothing" else MESSAGES[:3]

    def handler(conn):
        for chunk in chunks:
            getattr(conn, verb)(chunk)
        raise OSError("the disk failed")

    conn, got = connect(rig, serve(handler), rtr=rtr), []
    with pytest.raises(iwarp.Terminated):
        if not rtr:
            conn.send(b"speak")
        for message in conn:
            got.append(message.data)
    assert (got, logged(faults)) == (chunks, [OSError])


def test_a_slow_client_gets_all_that_was_posted_before_the_error(rig, serve, faults):
    raising = threading.Event()

    def handler(conn):
        with conn:  # which must not close in order either
            conn.recv(20)
            conn.post_send(bytes(HUGE))
            conn.post_write(b"last", iwarp.RemoteBuffer(7, 0, 4))
            raising.set()
            raise KeyError

    peer = narrow_model(rig, serve(handler, sock=narrow_port()).address)
    peer.startup()
    peer.send(wire.send(1))
    assert raising.wait(20)
    peer.send(wire.send(2))
    *segments, write, terminate = peer.until_end()
    peer.close()
    assert (whole(segments), write.payload, terminate.code) == ([bytes(HUGE)], b"last", (0, 0, 0))
    assert logged(faults) == [KeyError]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("status", "ending"), [(None, iwarp.Closed), (1, iwarp.Terminated)])
def test_a_handler_that_exits_fails_if_its_status_says_so(status, ending):
    def handler(conn):
        conn.send(b"part")
        raise SystemExit(status)

    with iwarp.serve(handler) as server, iwarp.connect(*server.address) as conn:
        assert conn.recv(20).data == b"part"
        with pytest.raises(ending):
            conn.recv(20)


@in_a_loop
async def test_a_handler_that_awaits_something_cancelled_has_failed():
    async def handler(conn):
        await conn.send(b"part")
        (rest := asyncio.Future()).cancel()
        await rest

    async with aio.serve(handler) as server, aio.connect(*server.address) as conn:
        assert (await conn.recv(20)).data == b"part"
        with pytest.raises(iwarp.Terminated):
            await conn.recv(20)


def test_a_handlers_own_timeout_is_an_error_for_the_client(rig, serve, faults):
    def handler(conn):
        conn.send(b"part")
        conn.recv(0)

    conn = connect(rig, serve(handler))
    assert conn.recv(20).data == b"part"
    with pytest.raises(iwarp.Terminated):
        conn.recv(20)
    assert logged(faults) == [iwarp.Timeout]


@linux_only
def test_a_client_that_resets_during_the_close_is_a_warning_and_no_fault(rig, serve, caplog):
    served = []

    def handler(conn):
        conn.recv(20)
        conn.send(b"".join(MESSAGES))
        served.append(conn)

    peer = narrow_model(rig, serve(handler, sock=narrow_port()).address)
    peer.startup()
    peer.send(wire.send(1))
    wait_until(lambda: served and served[0].closed)
    peer.reset()
    wait_until(lambda: any("before the peer took" in line for line in caplog.messages))
    assert {record.levelname for record in caplog.records} == {"WARNING"}


def test_a_handler_that_returns_closes_in_order(rig, serve):
    conn = connect(rig, serve(lambda conn: conn.post_send(bytes(HUGE))))
    assert [len(message.data) for message in conn] == [HUGE]


# The gate


def test_a_gate_decides_who_is_served(rig, serve):
    served = []

    def gate(request):
        if request.private_data == b"stranger":
            request.reject(b"no")
        elif request.private_data == b"friend":
            request.accept(private_data=b"welcome", ird=3)

    def handler(conn):
        served.append(conn.negotiated.private_data)
        greet(conn)

    server = serve(handler, gate, private_data=b"usual")
    with pytest.raises(iwarp.Rejected) as caught:
        connect(rig, server, private_data=b"stranger")
    assert caught.value.private_data == b"no"
    for name, reply, ird in (b"friend", b"welcome", 3), (b"anyone", b"usual", 16):
        conn = connect(rig, server, private_data=name)
        assert (conn.negotiated.private_data, conn.negotiated.peer_ird) == (reply, ird)
        assert [message.data for message in conn] == [b"secret"]
    assert served == [b"friend", b"anyone"]


@pytest.mark.parametrize("how", ["own connection", "no events"])
def test_whatever_a_gate_accepts_with_is_served(api, rig, serve, how):
    def gate(request):
        if how == "own connection":
            api.Connection().accept(request)
        else:
            request.accept(on_event=None)

    assert [message.data for message in connect(rig, serve(greet, gate))] == [b"secret"]


@pytest.mark.parametrize(
    ("gate", "kind"),
    [
        (lambda request: {}[request.peer], KeyError),
        (lambda request: request.reject(bytes(600)), ValueError),
        (lambda request: request.accept(ird=-1), ValueError),
    ],
)
def test_a_gate_that_raises_rejects(rig, serve, faults, gate, kind):
    served = []
    with pytest.raises(iwarp.Rejected):
        connect(rig, serve(served.append, gate))
    assert (logged(faults), served) == ([kind], [])


def test_a_gate_whose_rejection_fails_lets_nobody_in(rig, serve):
    def gate(request):
        with pytest.raises(ValueError, match="too long"):
            request.reject(bytes(600))

    with pytest.raises(iwarp.Rejected):
        connect(rig, serve(greet, gate))


def test_a_slow_gate_holds_up_only_its_own_client(rig, serve):
    entered, go = threading.Event(), threading.Event()

    def gate(request):
        if request.private_data:
            entered.set()
            go.wait(20)

    server = serve(greet, gate)
    slow = rig.later(connect, rig, server, private_data=b"slow")
    assert entered.wait(20)
    assert (connect(rig, server).recv(20).data, slow.done()) == (b"secret", False)
    go.set()
    assert slow.result().recv(20).data == b"secret"


def test_a_gate_that_outlasts_its_server_lets_nobody_in(rig, serve, monkeypatch):
    monkeypatch.setattr(listener, "HANDLER_GRACE", 0.01)
    entered, go, served = threading.Event(), threading.Event(), []
    server = serve(served.append, lambda request: (entered.set(), go.wait(20)))
    connecting = rig.later(connect, rig, server)
    assert entered.wait(20)
    server.close()
    go.set()
    assert (type(connecting.exception()), served) == (iwarp.Rejected, [])


@pytest.mark.parametrize("how", ["returns", "spawns", "forgets"])
@in_a_loop
async def test_a_plain_gate_under_asyncio_that_rejects_lets_nobody_in(how):
    served, rejections = [], []

    def gate(event):
        rejections.append(rejecting := event.request.reject(b"no"))
        if how == "spawns":
            rejections.append(asyncio.create_task(rejecting))
        return rejecting if how == "returns" else None

    async def handler(conn):
        served.append(conn)

    async with aio.serve(handler, on_event=gate, timeout=0.3) as server:
        with pytest.raises(iwarp.Rejected):
            await (await aio.connect(*server.address)).close()
    rejections[0].close()
    assert served == []


@in_a_loop
async def test_a_client_that_a_gate_accepts_during_the_close_is_closed_too(monkeypatch):
    monkeypatch.setattr(listener, "HANDLER_GRACE", 0.01)
    entered, cancelled, accepted = (asyncio.Event() for _ in range(3))

    async def gate(event):
        if event.kind is aio.EventKind.REQUEST and event.private_data:
            entered.set()
            await cancelled.wait()
            await event.request.accept()
            accepted.set()

    async def handler(conn):
        try:
            await conn.recv()
        finally:
            cancelled.set()
            await accepted.wait()

    server = await aio.serve(handler, on_event=gate)
    async with aio.connect(*server.address):
        late = asyncio.ensure_future(aio.connect(*server.address, private_data=b"late"))
        await entered.wait()
        await server.close()
        async with await late as conn:
            with pytest.raises(iwarp.Terminated):  # since no handler has answered it
                await conn.recv(5)


# Draining


def answer(conn):
    conn.send(b"ready")
    conn.send(conn.recv().data)


def is_refused(rig, address):
    try:
        rig.keep(iwarp.connect(*address)).disconnect()
    except iwarp.Error as error:
        return isinstance(error, iwarp.Unreachable)
    return False


@pytest.mark.parametrize("gate", [None, lambda request: None], ids=["no gate", "gate"])
@pytest.mark.parametrize("timeout", [60, None])
def test_a_close_with_a_timeout_lets_handlers_finish(rig, serve, timeout, gate):
    server = serve(answer, gate)
    conn, address = connect(rig, server), server.address
    conn.recv(20)
    closing = rig.later(server.close, timeout=timeout)
    wait_until(lambda: is_refused(rig, address))
    with pytest.raises(iwarp.Timeout):
        conn.recv(0.05)
    assert not closing.done()
    conn.send(b"question")
    assert [message.data for message in conn] == [b"question"]
    closing.result()


@pytest.mark.parametrize("timeout", [(), (0.05,)], ids=["default", "short"])
def test_a_close_ends_the_handlers_that_take_longer(rig, serve, timeout):
    server = serve(answer)
    conn = connect(rig, server)
    server.close(*timeout)
    assert [message.data for message in conn] in ([b"ready"], [])
    assert isinstance(conn.error, iwarp.Closed)


@pytest.mark.parametrize("sent", [[], [b"first of two"]])
def test_a_client_that_is_cut_inside_an_answer_gets_an_error(rig, serve, sent):
    answering = threading.Event()

    def handler(conn):
        conn.recv(20)
        for message in sent:
            conn.send(message)
        answering.set()
        wait_until(lambda: conn.error)

    server = serve(handler)
    conn = connect(rig, server)
    conn.send(b"question")
    assert answering.wait(20)
    server.close()
    assert [conn.recv(20).data for _ in sent] == sent
    with pytest.raises(iwarp.Terminated):
        list(conn)


@pytest.mark.parametrize(
    ("how", "ending"),
    [("busy", iwarp.Terminated), ("waiting", iwarp.Closed), ("got over it", iwarp.Closed)],
)
@in_a_loop
async def test_a_handler_that_something_else_cancels(how, ending):
    tasks = asyncio.Queue()

    async def handler(conn):
        await conn.send(b"first")
        if how == "got over it":
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await asyncio.sleep(60)
        tasks.put_nowait(asyncio.current_task())
        await (asyncio.sleep(60) if how == "busy" else conn.recv())

    async with aio.serve(handler) as server:
        conn = await aio.connect(*server.address)
        (await tasks.get()).cancel()
        assert (await conn.recv(20)).data == b"first"
        with pytest.raises(ending):
            await conn.recv(20)
        await conn.close()


@in_a_loop
async def test_a_close_also_closes_a_client_whose_handler_has_yet_to_begin():
    closings = asyncio.Queue()

    async def gate(event):
        if event.request:
            conn = await event.request.accept()
            conn.disconnect(abrupt=True)  # so that the server has no answer to wait for
            closings.put_nowait((conn, asyncio.create_task(server.close())))

    async def handler(conn):
        await conn.recv()

    server = await aio.serve(handler, on_event=gate)
    client = await aio.connect(*server.address, wait=False)
    conn, closing = await closings.get()
    await closing
    assert conn.closed  # so no event of its comes later
    client.disconnect(abrupt=True)
    await client.close()


def test_a_handler_that_waits_for_a_completion_is_closed_in_order(rig, serve):
    def handler(conn):
        conn.send(b"ready")
        conn.cq.wait()

    server = serve(handler, recv_size=64)
    conn = connect(rig, server)
    conn.recv(20)
    server.close()
    assert list(conn) == []


def test_a_client_that_is_cut_inside_a_posted_answer_gets_an_error(rig, serve, monkeypatch):
    # A cancelled handler's close flushes posted work that has not gone by then.
    monkeypatch.setattr("iwarp._endpoint.connection.QUICK_CLOSE_TIMEOUT", 20)
    served = []

    def handler(conn):
        conn.recv(20)
        conn.post_send(bytes(HUGE))
        served.append(conn)
        conn.cq.wait()
        conn.send(b"second of two")

    server = serve(handler, sock=narrow_port())
    peer = narrow_model(rig, server.address)
    peer.startup()
    peer.send(wire.send(1))
    wait_until(lambda: served)
    closing = rig.later(server.close)
    wait_until(lambda: served[0].error)
    *segments, terminate = peer.until_end()
    peer.close()
    closing.result()
    assert (whole(segments), terminate.code) == ([bytes(HUGE)], (0, 0, 0))


def test_a_second_close_cuts_a_drain_short(rig, serve):
    server = serve(answer)
    conn, address = connect(rig, server), server.address
    conn.recv(20)
    draining = rig.later(server.close, None)
    wait_until(lambda: is_refused(rig, address))
    server.close()
    draining.result()
    assert list(conn) == []


def test_a_close_does_not_cost_a_slow_client_what_was_sent(rig, serve, monkeypatch):
    monkeypatch.setattr("iwarp._endpoint.connection.QUICK_CLOSE_TIMEOUT", 0.01)
    monkeypatch.setattr("iwarp._endpoint.transport.linger._DATA_TIMEOUT", 0.01)
    sent = threading.Event()

    def handler(conn):
        conn.recv(20)
        for message in MESSAGES:
            conn.send(message)
        sent.set()
        conn.recv()

    server = serve(handler, sock=narrow_port())
    peer = narrow_model(rig, server.address)
    peer.startup()
    peer.send(wire.send(1))
    assert sent.wait(20)
    server.close()
    peer.send(wire.send(2))
    assert whole(peer.until_end()) == MESSAGES


@pytest.mark.parametrize(("timeout", "kind"), [(-1, ValueError), ("soon", TypeError)])
def test_a_wrong_timeout_leaves_the_server_serving(rig, serve, timeout, kind):
    server = serve(greet)
    with pytest.raises(kind, match="timeout"):
        server.close(timeout)
    assert connect(rig, server).recv(20).data == b"secret"


@pytest.mark.parametrize("insists", ["nobody", "the server", "the gate"])
def test_a_large_reply_goes_to_what_could_be_siw_only_if_insisted_on(rig, serve, insists):
    """The tolerance `large-reply`"""
    gate = (lambda request: request.accept(large_reply=True)) if insists == "the gate" else None
    server = serve(greet, gate, private_data=b"x" * 300, large_reply=insists == "the server")
    peer = narrow_model(rig, server.address)
    reply = peer.startup()
    peer.close()
    refused = insists == "nobody"
    assert (bool(reply[16] & wire.R), reply.count(b"x")) == (refused, 0 if refused else 300)
    assert connect(rig, server).negotiated.private_data == b"x" * 300  # it offers what siw cannot
