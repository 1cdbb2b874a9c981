"""What all of the device's objects share."""

import asyncio
import errno
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import iwarp._log as log
import iwarp.aio as aio
from iwarp._addresses import show
from iwarp._device.config import Config
from iwarp._device.files import refusal
from iwarp._device.identity import MAX_READS
from iwarp._device.network import Network
from iwarp._device.numbers import QpNumbers
from iwarp._endpoint.engine.results import Completion
from iwarp._errors import Error, Timeout


class Device:
    def __init__(self, config: Config) -> None:
        self.host, self._say = config.host, config.say
        self.options: dict[str, Any] = dict(config.options)
        self.max_ird: int = self.options.pop("ird", MAX_READS)
        self.max_ord: int = self.options.pop("ord", MAX_READS)
        self._said: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.network = _network(config, self)
        self.numbers = QpNumbers(config.host, self.network, self.spawn)
        self.cm_ids: dict[int, Any] = {}
        self._indexes = {0}  # of the keys that are in use
        # All connections report here, and a completion's id is the function that is to have it.
        self.completions = aio.CompletionQueue(depth=1 << 24)
        self._dispatching = asyncio.create_task(self._dispatch())

    # Standard error

    def say(self, text: str) -> None:
        with suppress(OSError):  # nobody is reading it
            self._say(text)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def lacks(self, what: str) -> OSError:
        self.say_once(f"the device has no {what}, so the program gets EOPNOTSUPP")
        return refusal(errno.EOPNOTSUPP)

    # Keys

    def new_key(self) -> int:
        """It is hard to guess (RFC 5040 section 8.1.1). A window changes its low 8 bits."""
        while (key := secrets.randbits(32)) >> 8 in self._indexes:
            pass
        self._indexes.add(key >> 8)
        return key

    def free_key(self, key: int) -> None:
        self._indexes.discard(key >> 8)

    # The endpoint's completions

    async def _dispatch(self) -> None:
        while True:
            _deliver(await self.completions.wait_many())

    def deliver_completions(self) -> None:
        """They must reach the program before the news that their connection has ended."""
        _deliver(self.completions.poll())

    # Work in the background

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """The supervisor does not exit before it is done."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    def retire(self, conn: aio.Connection) -> None:
        """The peer reaches no more memory, but still gets all that the program has sent."""
        conn.allow(remote_read=False, remote_write=False, remote_atomic=False)
        conn.disconnect()
        self.spawn(self.close_connection(conn))

    async def close_connection(self, conn: aio.Connection) -> None:
        try:
            await conn.close()
        except Timeout as error:
            assert conn.peer
            self.say(f"not all may have reached {show(conn.peer)}: {error}")
        except Error:
            pass  # its queue pair has reported that, if it is still there

    async def settle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        await self.settle()
        await self.numbers.close()
        await self.network.close()
        self._dispatching.cancel()


def _deliver(completions: list[Completion]) -> None:
    for completion in completions:
        try:
            completion.id(completion)
        except Exception:  # one queue pair's trouble must not stop the others
            log.faults.exception("the device failed to handle a completion")


def _network(config: Config, device: Device) -> Network:
    if not config.faults:
        return Network(device.options)
    from iwarp._device.faults import FaultyNetwork  # only here, since it is slow to import

    return FaultyNetwork(device.options, config.faults, config.seed, device.say)
