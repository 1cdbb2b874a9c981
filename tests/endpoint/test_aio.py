"""What only asyncio has: cancellation, `serve`, and no threads."""

import asyncio
import functools
import subprocess
import sys

import pytest

import iwarp
from iwarp import aio
from tests import wire
from tests.peer import PeerListener


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def pair(**options):
    async with aio.listen(**options) as listener:
        connecting = asyncio.create_task(aio.connect(*listener.address))
        server = await (await listener.next_request()).accept()
        return await connecting, server


async def cancel_after(turns, coroutine):
    """Its result, or None if the cancellation came first."""
    task = asyncio.create_task(coroutine)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else [task.result()]


async def echo(conn):
    async for message in conn:
        await conn.send(message.data)


def test_it_has_the_same_names():
    assert set(aio.__all__) == set(iwarp.__all__) - {"accel"} | {"Server", "serve"}
    for name in ("Connection", "Listener", "Request", "CompletionQueue"):
        ours, theirs = ({n for n in dir(getattr(m, name)) if n[0] != "_"} for m in (aio, iwarp))
        assert ours == theirs


def test_it_starts_no_thread():
    program = """
import asyncio, threading, iwarp.aio as aio
async def main():
    async def greet(conn):
        await conn.send(b"hi")
    async with aio.serve(greet, on_event=print) as server, aio.connect(*server.address) as conn:
        print(await conn.recv(), threading.active_count())
asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", program], capture_output=True, text=True
    )
    assert (f"{iwarp.Message(b'hi')} 1" in done.stdout, done.stderr) == (True, "")


@pytest.mark.parametrize("into", [False, True])
@in_a_loop
async def test_a_cancelled_recv_loses_no_message(into):
    client, server = await pair()
    async with client, server:
        messages = [bytes([n]) * (700_000 if n % 3 else 5) for n in range(60)]
        received, cancellations = [], 0
        for n, message in enumerate(messages):
            client.post_send(message)
            for turns in range(n % 4, 1000):
                buffer = bytearray(700_000)
                result = await cancel_after(
                    turns, server.recv_into(buffer) if into else server.recv()
                )
                if result:
                    received.append(buffer[: result[0]] if into else result[0].data)
                    break
                buffer.clear()
                cancellations += 1
        assert received == messages
        assert cancellations >= 30


@in_a_loop
async def test_a_cancelled_send_goes_whole_or_not_at_all():
    client, server = await pair()
    async with client, server:
        first, second = bytearray(b"a" * (40 << 20)), bytearray(b"b" * 100)
        assert await cancel_after(2, client.send(first)) is None
        assert await cancel_after(2, client.send(second)) is None
        first.clear()
        second.clear()
        receiving = asyncio.create_task(server.recv())
        await client.send(b"next")
        assert (await receiving).data == b"a" * (40 << 20)
        assert (await server.recv()).data == b"next"


@in_a_loop
async def test_a_cancelled_read_leaves_its_buffer_alone():
    client, server = await pair()
    async with client, server:
        remote = server.register(b"x" * (20 << 20), remote_read=True).remote
        for turns in range(1, 8):
            buffer = bytearray(20 << 20)
            assert await cancel_after(turns, client.read(remote, buffer)) is None
            buffer[:] = b"mine"
            assert (await client.read(remote[:2]), buffer) == (b"xx", b"mine")


@in_a_loop
async def test_a_cancelled_next_request_loses_no_client():
    async with aio.listen() as listener:
        connecting, turns = asyncio.create_task(aio.connect(*listener.address)), 0
        while not (result := await cancel_after(turns % 3, listener.next_request())):
            turns += 1
        async with result[0].accept(), await connecting as client:
            await client.flush()
        assert turns


@in_a_loop
async def test_a_cancelled_close_goes_on():
    client, server = await pair()
    client.post_send(bytes(12 << 20))
    assert await cancel_after(2, client.close()) is None
    assert [len(message.data) async for message in server] == [12 << 20]
    await client.close()


@in_a_loop
async def test_a_connect_cancelled_half_way_closes_its_socket():
    model = PeerListener()
    connecting = asyncio.create_task(aio.connect(*model.address))
    peer = await asyncio.to_thread(model.accept)
    assert await asyncio.to_thread(peer.startup) == wire.request(
        data=wire.block(rtr="send write read")
    )
    connecting.cancel()
    await asyncio.wait([connecting])
    with pytest.raises(ConnectionResetError):
        peer.next()
    model.close()


@in_a_loop
async def test_a_loop_of_calls_that_never_wait_lets_others_run():
    client, server = await pair()
    async with client, server:
        receiving, sent = asyncio.create_task(server.recv()), 0
        while not receiving.done():
            await client.send(b"")
            sent += 1
        assert sent < 1000


@in_a_loop
async def test_serve():
    async def ask(n):
        async with aio.connect(*server.address) as conn:
            await conn.send(b"%d" % n)
            return int((await conn.recv()).data), conn.negotiated.private_data

    async with aio.serve(echo, private_data=b"echo") as server:
        assert await asyncio.gather(*map(ask, range(100))) == [(n, b"echo") for n in range(100)]


@in_a_loop
async def test_a_served_handler_that_raises_closes_its_own_connection_alone(faults):
    async def divide(conn):
        async for message in conn:
            await conn.send(b"%d" % (12 // int(message.data)))

    async with aio.serve(divide) as server:
        good, bad, rude = [await aio.connect(*server.address) for _ in range(3)]
        rude.disconnect(abrupt=True)  # no fault of the handler's
        await bad.send(b"0")
        with pytest.raises(iwarp.Terminated):
            await bad.recv(20)
        await good.send(b"4")
        assert (await good.recv()).data == b"3"
        await good.close()
    assert [record.exc_info[0] for record in faults] == [ZeroDivisionError]
    faults.clear()


@pytest.mark.parametrize("how", ["close", "cancel", "from a handler"])
@in_a_loop
async def test_stopping_a_server_closes_its_connections(how):
    async def handler(conn):
        await conn.recv()
        await server.close()

    server = await aio.serve(handler)
    serving = asyncio.create_task(server.serve_forever())
    clients = [await aio.connect(*server.address) for _ in range(3)]
    if how == "cancel":
        serving.cancel()
    else:
        await (server.close() if how == "close" else clients[0].send(b"stop"))
    await asyncio.wait([serving])
    assert [[message async for message in client] for client in clients] == [[], [], []]
    with pytest.raises(iwarp.Unreachable):
        await aio.connect(*server.address)


@in_a_loop
async def test_async_handlers_of_one_queue_do_not_overlap():
    trace, finished = [], asyncio.Event()

    async def handler(completion):
        trace.append(completion.id)
        await asyncio.sleep(0.001)
        trace.append(completion.id)
        if completion.id == 2:
            finished.set()

    async with aio.CompletionQueue(handler=handler) as cq:
        client, server = await pair(cq=cq)
        async with client, server:
            for n in range(3):
                server.post_send(b"", id=n)
            await finished.wait()
    assert trace == [0, 0, 1, 1, 2, 2]


@in_a_loop
async def test_the_front_ends_do_not_mix():
    with pytest.raises(ValueError, match="another front end"):
        aio.Connection(cq=iwarp.CompletionQueue())
    with pytest.raises(ValueError, match="another front end"):
        iwarp.Connection(cq=aio.CompletionQueue())


@in_a_loop
async def test_an_async_request_handler_that_raises_rejects(faults):
    async def handler(event):
        await asyncio.sleep(0)
        raise KeyError

    async with aio.listen(on_event=handler, timeout=None) as listener:
        with pytest.raises(iwarp.Rejected):
            await aio.connect(*listener.address)
    assert [record.exc_info[0] for record in faults] == [KeyError]
    faults.clear()


@in_a_loop
async def test_cancelling_a_call_frees_those_behind_it():
    client, server = await pair(ird=1, max_unread=1)
    await client.send(b"the server reads nothing after this")
    while not server.counters.messages_received["send"]:
        await asyncio.sleep(0.001)
    calls = [
        asyncio.create_task(call) for call in (client.flush(), client.flush(), client.send(b""))
    ]
    assert not (await asyncio.wait(calls, timeout=0.05))[0]
    calls[1].cancel()
    await asyncio.wait_for(calls[2], 20)
    await server.recv()
    await calls[0]
    await client.close()
    await server.close()
