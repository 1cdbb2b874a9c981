"""A call's exception does not keep the caller's buffer pinned.

Each test closes an mmap while it still holds the exception, as leaving `with mmap(...)` does.
"""

import asyncio
import inspect
import io
import mmap
import signal
import threading

import pytest

import iwarp
from iwarp import aio
from tests import wire
from tests.endpoint import fronts
from tests.endpoint.delivering import HUGE, against_narrow_model
from tests.endpoint.fronts import plain
from tests.peer import wait_until

TINY, FITTING, VAST = (iwarp.RemoteBuffer(7, 0, size) for size in (1, HUGE, 2 * HUGE))
SHAPES = {
    "mmap": lambda memory: memory,
    "slice": lambda memory: memoryview(memory)[:HUGE],
    "list": lambda memory: [memoryview(memory)[:8], memoryview(memory)[8:]],
}


def failure(api, call, shape="mmap"):
    """The type of the call's error. A proxy would pin its arguments, so this uses none.

    `call` is given a function that makes the buffer, so that no variable here or there holds that.
    """

    def blocking():
        with mmap.mmap(-1, HUGE) as memory:
            call(lambda: SHAPES[shape](memory))

    async def awaiting():
        with mmap.mmap(-1, HUGE) as memory:
            if inspect.isawaitable(result := call(lambda: SHAPES[shape](memory))):
                await result

    with pytest.raises((Exception, KeyboardInterrupt)) as caught:
        api.loop.call(awaiting) if isinstance(api, fronts.Asyncio) else blocking()
    return caught.type


def in_a_batch(conn, buffer, error=None):
    with conn.batch() as batch:
        batch.post_recv(buffer())
        batch.post_send(buffer())
        batch.post_write(buffer(), FITTING)
        if error:
            raise error


def over_full(post):
    def call(conn, buffer):
        post(conn, lambda: bytearray(HUGE))
        post(conn, buffer)

    return call


# For a connection whose queues are 1 deep
MISTAKES = {
    "write": (ValueError, lambda c, b: c.write(b(), TINY)),
    "write, by name": (ValueError, lambda c, b: c.write(data=b(), remote=TINY)),
    "post_write": (ValueError, lambda c, b: c.post_write(b(), TINY)),
    "read": (ValueError, lambda c, b: c.read(VAST, b())),
    "post_read": (ValueError, lambda c, b: c.post_read(VAST, into=b())),
    "timeout": (ValueError, lambda c, b: c.send(b(), timeout=-1)),
    "invalidate": (ValueError, lambda c, b: c.send(b(), invalidate=-1)),
    "no such argument": (TypeError, lambda c, b: c.send(b(), soon=True)),
    "send queue": (iwarp.QueueFull, over_full(lambda c, b: c.post_send(b()))),
    "receive queue": (iwarp.QueueFull, over_full(lambda c, b: c.post_recv(b()))),
    "batch, too large": (iwarp.QueueFull, in_a_batch),
    "batch, given up": (KeyError, lambda c, b: in_a_batch(c, b, KeyError)),
    "batch, not entered": (ValueError, lambda c, b: c.batch().post_send(b())),
}
# These take no list
MISTAKES_WITH_ONE = {
    "send, a str": (TypeError, lambda c, b: c.send([b(), "text"])),
    "post_recv, read-only": (TypeError, lambda c, b: c.post_recv([b(), b"fixed"])),
    "send_immediate": (ValueError, lambda c, b: c.send_immediate(b())),
    "post_immediate": (ValueError, lambda c, b: c.post_immediate(b())),
    "recv_into": (ValueError, lambda c, b: c.recv_into(b())),
    "register": (ValueError, lambda c, b: c.register(b(), stag=-1)),
    "pd.register": (ValueError, lambda c, b: c.pd.register(b(), offset=-1)),
}


@pytest.mark.parametrize("name", [*MISTAKES, *MISTAKES_WITH_ONE])
def test_a_mistake(api, rig, name):
    conn, _ = against_narrow_model(rig, receives="posted", send_depth=1, recv_depth=1)
    kind, call = MISTAKES.get(name) or MISTAKES_WITH_ONE[name]
    for shape in SHAPES if name in MISTAKES else ["mmap", "slice"]:
        assert failure(api, lambda buffer: call(plain(conn), buffer), shape) is kind, shape


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("state", ["full", "closed", "ring"])
def test_a_shared_queue_that_takes_no_more(api, rig, shape, state):
    size = 8 if state == "ring" else None
    srq = api.SharedReceiveQueue(rig.keep(api.CompletionQueue()), depth=1, size=size)
    if state == "full":
        srq.post_recv(bytearray(8))
    elif state == "closed":
        srq.close()
    kind = {"full": iwarp.QueueFull, "closed": iwarp.Closed, "ring": ValueError}[state]
    assert failure(api, lambda buffer: plain(srq).post_recv(buffer()), shape) is kind


def test_private_data_that_is_too_long(api, rig):
    front, listener = aio if isinstance(api, fronts.Asyncio) else iwarp, rig.listen()
    rig.scripted_client(listener)
    request = plain(listener.next_request(20))
    for call in (
        lambda buffer: front.connect(*plain(listener).address, private_data=buffer()),
        lambda buffer: front.listen(private_data=buffer()),
        lambda buffer: request.accept(private_data=buffer()),
        lambda buffer: request.reject(buffer()),
        lambda buffer: iwarp.RemoteBuffer.unpack(buffer()),
    ):
        assert failure(api, call) is ValueError


WAITS = {
    "send": lambda conn, buffer, **options: conn.send(buffer(), **options),
    "write": lambda conn, buffer, **options: conn.write(buffer(), FITTING, **options),
    "read": lambda conn, buffer, **options: conn.read(FITTING, buffer(), **options),
    "recv_into": lambda conn, buffer, **options: conn.recv_into(buffer(), **options),
}
every_wait = pytest.mark.parametrize(
    ("name", "shape"), [(name, "slice" if name == "recv_into" else "list") for name in WAITS]
)


def get_half_way(conn, peer, name):
    """Returns once the call has begun to use its buffer."""
    if name == "recv_into":
        wait_until(lambda: plain(conn)._transport.receivers)
        ulpdu = wire.send(1, b"half", last=False)
    elif (segment := peer.next()).opcode == wire.READ_REQUEST:
        ulpdu = wire.tagged(wire.READ_RESPONSE, *segment.read[:2], b"half", last=False)
    else:
        return
    peer.send(ulpdu)
    wait_until(lambda: conn.counters.fpdus_received == 2)


@every_wait
def test_a_timeout_and_a_call_after_it(api, rig, name, shape):
    conn = plain(against_narrow_model(rig)[0])

    def call(buffer):
        return WAITS[name](conn, buffer, timeout=0.02)

    again = iwarp.ConnectionLost if name in ("send", "write") else iwarp.Timeout
    assert [failure(api, call, shape) for _ in range(2)] == [iwarp.Timeout, again]


ENDINGS = {
    "reset": (iwarp.ConnectionLost, lambda conn, peer: peer.reset()),
    "terminate": (iwarp.Terminated, lambda conn, peer: peer.send(wire.terminate("00000000"))),
    "violation": (iwarp.Terminated, lambda conn, peer: peer.send(wire.send(1, b"x", mo=999))),
    "bad CRC": (iwarp.Terminated, lambda conn, peer: peer.raw(wire.fpdu(bytes(20), crc=False))),
    "abrupt": (iwarp.Closed, lambda conn, peer: conn.disconnect(abrupt=True)),
}


@every_wait
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_connection_that_ends_half_way(api, rig, name, shape, ending):
    (conn, peer), (kind, end) = against_narrow_model(rig), ENDINGS[ending]
    failing = rig.later(failure, api, lambda buffer: WAITS[name](plain(conn), buffer), shape)
    get_half_way(conn, peer, name)
    end(conn, peer)
    assert failing.result() is kind


@every_wait
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_ctrl_c_or_a_cancellation_half_way(api, rig, name, shape):
    (conn, peer), main, limits = against_narrow_model(rig), threading.get_ident(), []

    def call(buffer):
        return WAITS[name](plain(conn), buffer)

    async def limited(buffer):
        async with asyncio.timeout(None) as limit:
            limits.append(limit)
            await call(buffer)

    def interrupt():
        get_half_way(conn, peer, name)
        if limits:
            api.loop.call(limits[0].reschedule, 0)
        else:
            signal.pthread_kill(main, signal.SIGINT)

    interrupting = rig.later(interrupt)
    if isinstance(api, fronts.Asyncio):
        assert failure(api, limited, shape) is TimeoutError
    else:
        assert failure(api, call, shape) is KeyboardInterrupt
    interrupting.result()


@pytest.mark.parametrize("message", ["too long", "immediate"])
def test_a_message_that_recv_into_cannot_return(api, rig, message):
    client, server = rig.pair()
    failing = rig.later(failure, api, lambda buffer: plain(server).recv_into(buffer()), "slice")
    wait_until(lambda: plain(server)._transport.receivers)
    client.send(bytes(HUGE + 1)) if message == "too long" else client.send_immediate(bytes(8))
    assert failing.result() is ValueError


def test_recv_into_takes_the_ownerless_view_of_a_buffered_reader(rig):
    client, server = rig.pair()

    class Raw(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, view):
            return server.recv_into(view, 20)

    for part in b"hel", b"lo\nworld\n":
        client.send(part)
    with io.BufferedReader(Raw()) as reader:
        assert [reader.readline() for _ in range(2)] == [b"hello\n", b"world\n"]
