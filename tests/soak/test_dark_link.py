"""A link that stops carrying anything, so that neither a FIN nor a reset tells of it."""

import json
import select
import time

from tests.soak import hosts

# A server prints its port. Both ends print a line once all is up, then one as each connection ends.
END = """
import asyncio, json, sys, iwarp, iwarp.aio
from tests.soak.traffic import done

STATES = "idle", "sending", "reading", "paused", "without"
front, host, port = sys.argv[1:]
api = iwarp if front == "blocking" else iwarp.aio

async def call(function, *arguments):
    return await (asyncio.to_thread(function, *arguments) if api is iwarp else function(*arguments))

async def outcome(state, conn):
    try:
        if state == "sending":
            await call(conn.send, bytes(64 << 20))
        elif state == "reading":
            await call(conn.flush)
        elif state == "paused":
            while not conn.error:
                await asyncio.sleep(0.05)
            assert (await call(conn.recv)).data == b"unread"
        await call(conn.recv)
    except iwarp.Error as error:
        print(json.dumps([state, type(error).__name__, str(error)]), flush=True)

async def main():
    conns = {}
    if port == "0":
        listener = await done(api.listen(host, keepalive=2, max_unread=1))
        print(listener.address[1], flush=True)
    for state in STATES:
        options = {"keepalive": None} if state == "without" else {}
        if port == "0":
            conn = await done((await done(listener.next_request())).accept(**options))
        else:
            options = {"keepalive": 2, "max_unread": 1} | options
            conn = await done(api.connect(host, int(port), **options))
        conns[state] = conn
    await done(conns["paused"].send(b"unread"))
    await asyncio.sleep(3)  # silence alone, with a peer that answers the probes, ends nothing
    print([each.error for each in conns.values()], flush=True)
    await asyncio.to_thread(input)
    await asyncio.gather(*(outcome(*each) for each in conns.items()))

asyncio.run(main())
"""


def test_keepalive_finds_a_link_that_has_gone_dark(namespaces):
    with hosts.joined() as (near, far):
        servers = [far.python("-c", END, front, far.address, 0) for front in ("blocking", "aio")]
        ports = [server.stdout.readline().strip() for server in servers]
        ends = servers + [
            near.python("-c", END, front, far.address, port)
            for front, port in zip(("aio", "blocking"), ports, strict=True)
        ]
        for end in ends:
            assert end.stdout.readline() == "[None, None, None, None, None]\n"
        for host in (near, far):
            host.lose(1)
        dark = time.monotonic()
        for end in ends:
            print(file=end.stdin, flush=True)
        for end in ends:
            assert sorted(json.loads(end.stdout.readline()) for _ in range(4)) == [
                [state, "ConnectionLost", "TCP failed: connection timed out"]
                for state in ("idle", "paused", "reading", "sending")
            ]
        assert (
            time.monotonic() - dark < 10
        )  # TCP's own patience is a quarter of an hour, or for ever
        assert select.select([end.stdout for end in ends], [], [], 1)[0] == []
