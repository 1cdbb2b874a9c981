"""What the soak's clients and servers do on one connection, written once for both front ends.

A blocking call's result is never awaitable, so on that front end these coroutines never suspend.
"""

import contextlib
import inspect
import itertools
import sys

import iwarp

SIZE = 256 * 1024  # of a server's region, whose last 8 octets are for atomics
PATIENCE = 60
OPTIONS = {"timeout": PATIENCE, "keepalive": 14}  # a probe shows a server a reset that was lost
_GOODBYE, _RESET = b"\xffgoodbye", b"\xffreset"  # no other message begins so


async def done(result):
    return await result if inspect.isawaitable(result) else result


def check(what, found, expected):
    if found != expected:
        raise AssertionError(f"{what}: found {found!r:.80}, and not {expected!r:.80}")


async def serve(api, request, tally):
    """Opens a region to the client, and echoes its Sends."""
    conn = api.Connection()
    try:
        rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
        region = conn.register(bytearray(SIZE), **rights)
        await done(conn.accept(request, private_data=region.remote.pack()))
        data = None
        while data not in (_GOODBYE, _RESET):
            data = (await done(conn.recv())).data
            tally["Sends"] += 1
            await done(conn.send(data, timeout=PATIENCE))
        with contextlib.suppress(iwarp.ConnectionLost if data == _RESET else iwarp.Closed):
            check("a message after the last", await done(conn.recv(PATIENCE)), None)
        tally["connections"] += 1
    finally:
        await done(conn.close())


class Client:
    """Keeps a copy of what the server's region must hold, and checks every result against it."""

    def __init__(self, api, random, tally):
        self._random, self._tally = random, tally
        self._posted = random.random() < 0.3
        self._conn = api.Connection(
            receives="posted" if self._posted else "auto",
            mulpdu=random.choice([None, None, None, 1001]),
            revision=random.choice([1, 2, 2]),
            rtr=random.choice([None, "send", "write", "read"]),
            crc=random.random() < 0.8,
            markers=random.random() < 0.2,
            **OPTIONS,
        )
        self._copy = bytearray(SIZE)

    async def connect(self, address):
        await done(self._conn.connect(*address))
        self._remote = iwarp.RemoteBuffer.unpack(self._conn.negotiated.private_data)

    async def step(self):
        steps = self._send, self._send, self._write, self._read, self._atomics, self._batch
        await self._random.choice(steps)()

    async def close(self):
        await self._read(slice(0, SIZE))  # so no Write goes unchecked
        abrupt = self._random.random() < 0.1
        await self._echo([_RESET if abrupt else _GOODBYE])
        self._conn.disconnect(abrupt=abrupt)
        await done(self._conn.close())
        self._tally["connections"] += 1

    def _span(self):
        length = self._random.randrange(self._random.choice([64] * 6 + [4096] * 3 + [SIZE - 8]))
        start = self._random.randrange(SIZE - 8 - length)
        return slice(start, start + length)

    def _data(self, span):
        self._tally["octets"] += span.stop - span.start
        return self._random.randbytes(span.stop - span.start)

    def _messages(self):
        return [b"\0" + self._data(self._span()) for _ in range(self._random.randint(1, 4))]

    async def _send(self):
        await self._echo(self._messages())

    async def _echo(self, messages):
        buffers = self._expect(messages)
        for message in messages:
            await done(self._conn.send(message, timeout=PATIENCE))
        await self._collect(messages, buffers, 0)

    def _expect(self, messages):
        buffers = [bytearray(len(message)) for message in messages]
        for id, buffer in enumerate(buffers if self._posted else []):
            self._conn.post_recv(buffer, id=id)
        return buffers

    async def _collect(self, messages, buffers, posted):
        """Checks the echoes, and returns the completions of so much other posted work."""
        conn, receives = self._conn, len(buffers) * self._posted
        found = [await done(conn.cq.wait(PATIENCE)) for _ in range(posted + receives)]
        check("errors", [each.error for each in found if each.error], [])
        for count, is_receive in ((posted, False), (receives, True)):
            ids = [each.id for each in found if (each.op is iwarp.Op.RECV) == is_receive]
            check("the order of completions", ids, list(range(count)))
        for message, buffer in zip(messages, buffers, strict=True):
            if not self._posted and self._random.random() < 0.5:
                check("a length", await done(conn.recv_into(buffer, PATIENCE)), len(message))
            elif not self._posted:
                buffer = (await done(conn.recv(PATIENCE))).data
            check("an echo", buffer, message)
        self._tally["Sends"] += len(messages)
        return [each for each in found if each.op is not iwarp.Op.RECV]

    def _written(self, span):
        self._copy[span] = data = self._data(span)
        self._tally["Writes"] += 1
        return data, self._remote[span]

    def _check_read(self, span, data):
        check("a Read", data, self._copy[span])
        self._tally["Reads"] += 1
        self._tally["octets"] += len(data)

    def _check_atomic(self, original, change):
        check("an atomic", original, int.from_bytes(self._copy[-8:], sys.byteorder))
        self._copy[-8:] = (change(original) % 2**64).to_bytes(8, sys.byteorder)
        self._tally["atomics"] += 1

    async def _write(self):
        await done(self._conn.write(*self._written(span := self._span()), timeout=PATIENCE))
        await self._read(span)

    async def _read(self, span=None):
        span = span or self._span()
        self._check_read(span, await done(self._conn.read(self._remote[span], timeout=PATIENCE)))

    async def _atomics(self):
        conn, word, value = self._conn, self._remote[SIZE - 8 :], self._random.getrandbits(64)
        original = await done(conn.fetch_add(word, value, timeout=PATIENCE))
        self._check_atomic(original, lambda old: old + value)
        swapped = await done(conn.cmp_swap(word, (original + value) % 2**64, 7, timeout=PATIENCE))
        self._check_atomic(swapped, lambda old: 7)

    async def _batch(self):
        spans, messages, ids = [self._span() for _ in range(4)], self._messages(), itertools.count()
        sinks = [bytearray(span.stop - span.start) for span in spans]
        buffers, batched = self._expect(messages), self._random.random() < 0.7
        with self._conn.batch() if batched else contextlib.nullcontext(self._conn) as poster:
            for span in spans:
                poster.post_write(*self._written(span), id=next(ids))
            for message in messages:
                poster.post_send(message, id=next(ids))
            for span, sink in zip(spans, sinks, strict=True):
                poster.post_read(self._remote[span], sink, id=next(ids))
            poster.post_fetch_add(self._remote[SIZE - 8 :], 1, id=next(ids))
        completions = await self._collect(messages, buffers, next(ids))
        for span, sink in zip(spans, sinks, strict=True):
            self._check_read(span, sink)
        self._check_atomic(completions[-1].original, lambda old: old + 1)
