"""One of the soak's processes, on the front end that its argument names. Any exception ends it.

Each line of its input calls a method of `Party`, and the result is a line of its output.
"""

import asyncio
import collections
import ctypes
import gc
import itertools
import json
import logging
import os
import sys
import threading
import time
import traceback
from pathlib import Path
from random import Random

import iwarp
import iwarp.aio
from iwarp.ddp import _stags
from tests.soak import traffic
from tests.soak.traffic import done

_CHURNERS = 6
_PAUSE = 0.01  # between a client's steps


class _Heap(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


_libc = ctypes.CDLL(None)
_libc.mallinfo2.restype = _Heap


def die(*why):
    print(*why, file=sys.stderr, flush=True)
    os._exit(1)


class Party:
    def __init__(self, front):
        self._blocking = front == "blocking"
        self._api = iwarp if self._blocking else iwarp.aio
        self._sleep = time.sleep if self._blocking else asyncio.sleep
        self._running, self._tally, self._lock = set(), collections.Counter(), threading.Lock()
        self._lasting = []

    def start(self, job, *arguments):
        """Runs `job(*arguments, tally)` in a thread or a task of its own."""

        async def run():
            try:
                await job(*arguments, tally := collections.Counter())
            except BaseException:
                die(*sys.argv[1:], traceback.format_exc())
            with self._lock:
                self._tally += tally
            self._running.remove(runner)

        if self._blocking:
            runner = threading.Thread(target=list, args=[run().__await__()], daemon=True)
            self._running.add(runner)
            runner.start()
        else:
            self._running.add(runner := asyncio.create_task(run()))

    async def listen(self, host):
        def on_event(event):
            if event.request:
                self.start(traffic.serve, self._api, event.request)

        listening = self._api.listen(host, on_event=on_event, crc=False, **traffic.OPTIONS)
        return (await done(listening)).address[1]

    async def _exercise(self, client, until, steps):
        for _ in steps:
            if time.monotonic() > until:
                break
            await client.step()
            await done(self._sleep(_PAUSE))

    async def _churn(self, addresses, random, until, tally):
        while time.monotonic() < until:
            client = traffic.Client(self._api, random, tally)
            await client.connect(random.choice(addresses))
            await self._exercise(client, until, range(random.randrange(8)))
            await client.close()

    async def _last(self, address, random, tally):
        """One connection for the whole soak, in which a leak for each message would show."""
        client = traffic.Client(self._api, random, tally)
        await client.connect(address)
        self._lasting.append((client, tally))

    async def work(self, addresses, seconds, seed):
        randoms = (Random(f"{seed} {sys.argv} {n}") for n in itertools.count())
        addresses, until = [tuple(each) for each in addresses], time.monotonic() + seconds
        for address in [] if self._lasting else addresses:
            self.start(self._last, address, next(randoms))
        await self.settle(0)
        for client, _ in self._lasting:
            self.start(lambda each, _: self._exercise(each, until, itertools.count()), client)
        for _ in range(_CHURNERS):
            self.start(self._churn, addresses, next(randoms), until)
        await self.settle(0)

    async def finish(self):
        for client, _ in self._lasting:
            self.start(lambda each, _: each.close(), client)
        await self.settle(0)
        return sum((tally for _, tally in self._lasting), self._tally)

    async def settle(self, jobs):
        while len(self._running) > jobs:
            await asyncio.sleep(0.02)

    async def measure(self, jobs):
        """What the process holds once just so many jobs are left."""
        await self.settle(jobs)
        end = time.monotonic() + 5
        while "iwarp-handler" in (each.name for each in threading.enumerate()):
            if time.monotonic() > end:
                break
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)  # for the last threads to be gone
        gc.collect()
        _libc.malloc_trim(0)  # or each thread's arena would keep its high-water mark
        heap = _libc.mallinfo2()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "resident KiB": pages * os.sysconf("SC_PAGE_SIZE") >> 10,
            "allocated KiB": heap.uordblks + heap.hblkhd >> 10,
            "objects": sys.getallocatedblocks(),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
        }


async def main(front):
    handler = logging.Handler()
    handler.emit = lambda record: die(handler.format(record))
    for name in ("iwarp.fault", "asyncio"):
        logging.getLogger(name).addHandler(handler)
    with iwarp.ProtectionDomain() as pd:  # fills the list of retired STags, which has a bound
        for _ in range(3 * _stags._QUARANTINE):
            pd.register(b"").close()
    party, orders = Party(front), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(orders)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in orders:
        name, *arguments = json.loads(line)
        print(json.dumps(await getattr(party, name)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
