"""The running asyncio loop, as the shared code wants to see it."""

import asyncio
import contextvars
import inspect
import socket
from asyncio.proactor_events import BaseProactorEventLoop
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import iwarp._log as log
from iwarp._endpoint.runtime.loop import READABLE, WRITABLE, HandlerSource
from iwarp._sockets import Resolution

_tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
_handling: contextvars.ContextVar[HandlerSource] = contextvars.ContextVar("iwarp_handler")


@dataclass(frozen=True, slots=True)
class AsyncioLoop:
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    report_fd = -1

    def __post_init__(self) -> None:
        if isinstance(self.loop, BaseProactorEventLoop):  # the default on Windows
            raise RuntimeError("iwarp.aio needs a loop that watches sockets: SelectorEventLoop")

    def watch(self, sock: socket.socket, events: int, callback: Callable[[int], None]) -> None:
        fd, loop = sock.fileno(), self.loop
        if events & READABLE:
            loop.add_reader(fd, callback, READABLE)
        else:
            loop.remove_reader(fd)
        if events & WRITABLE:
            loop.add_writer(fd, callback, WRITABLE)
        else:
            loop.remove_writer(fd)

    def delegate(self, fd: int, on_news: Callable[[], None] | None) -> None:
        pass

    def call_later(self, delay: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return self.loop.call_later(delay, callback)

    def resolve(self, host: str, port: int, callback: Callable[[Resolution], None]) -> None:
        async def look_up_and_call() -> None:
            callback(await look_up(host, port))

        self._spawn(look_up_and_call())

    def dispatch(self, source: HandlerSource) -> None:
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
