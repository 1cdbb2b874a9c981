"""The running asyncio loop, as the shared code wants to see it."""

import asyncio
import contextvars
import inspect
import socket
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import iwarp._log as log
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, HandlerSource, Timer
from iwarp._sockets import Resolution
from iwarp.aio._waker import on_socket

_tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
_handling: contextvars.ContextVar[HandlerSource] = contextvars.ContextVar("iwarp_handler")


class _Never:
    def cancel(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class AsyncioLoop:
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def __post_init__(self) -> None:
        if isinstance(self.loop, BaseProactorEventLoop):  # the default on Windows
            raise RuntimeError("iwarp.aio needs a loop that watches sockets: SelectorEventLoop")

    @property
    def is_running(self) -> bool:
        return self.loop.is_running()

    @property
    def is_closed(self) -> bool:
        """Its connections then have no callbacks, and are served as the program exits."""
        return self.loop.is_closed()

    def has_progress_thread(self) -> bool:
        return False

    def watch(self, sock: socket.socket, events: int, callback: Callable[[int], None]) -> None:
        fd, loop = sock.fileno(), self.loop
        if self.is_closed:
            return
        if events & READABLE:
            loop.add_reader(fd, on_socket, callback, READABLE)
        else:
            loop.remove_reader(fd)
        if events & WRITABLE:
            loop.add_writer(fd, on_socket, callback, WRITABLE)
        else:
            loop.remove_writer(fd)

    def call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # it has closed
            self.loop.call_soon_threadsafe(callback)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return _Never() if self.is_closed else self.loop.call_later(delay, callback)

    def resolve(self, host: str, port: int, callback: Callable[[Resolution], None]) -> None:
        async def look_up_and_call() -> None:
            callback(await look_up(host, port))

        self._spawn(look_up_and_call())

    def dispatch(self, source: HandlerSource) -> None:
        if not self.is_closed:
            self._spawn(_deliver(source))

    def current_handler(self) -> HandlerSource | None:
        return _handling.get(None)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        _tasks.add(task := self.loop.create_task(coroutine))
        task.add_done_callback(_tasks.discard)


async def look_up(host: str, port: int) -> Resolution:
    try:
        return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        return error


async def _deliver(source: HandlerSource) -> None:
    _handling.set(source)
    task, calls = asyncio.current_task(), 0
    while call := source.next_call():
        try:
            if inspect.isawaitable(result := call()):
                await result
        except (Exception, asyncio.CancelledError):
            if task and task.cancelling():
                raise
            log.faults.exception("a handler raised an exception")
        calls += 1
        if not calls % 64:  # a handler that posts more work could keep this going for ever
            await asyncio.sleep(0)
