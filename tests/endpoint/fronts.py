"""Gives `iwarp.aio` the blocking API's shape, so that one suite can test both front ends."""

import asyncio
import inspect
import threading

import iwarp
import iwarp.aio

_ON_THE_LOOP = (
    iwarp.aio.Connection,
    iwarp.aio.Listener,
    iwarp.aio.Request,
    iwarp.aio.Server,
    iwarp.aio.CompletionQueue,
    iwarp.SharedReceiveQueue,
    iwarp.Batch,
)


class Loop:
    """An event loop in a thread of its own."""

    def __init__(self):
        self.loop, self.faults = asyncio.new_event_loop(), []
        self.loop.set_exception_handler(lambda loop, context: self.faults.append(context))
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def call(self, function, *args, **kwargs):
        args, kwargs = map(plain, args), {name: plain(value) for name, value in kwargs.items()}
        if threading.current_thread() is self.thread:
            return function(*args, **kwargs)  # in a handler, which returns it to be awaited

        async def called():
            try:
                result = function(*args, **kwargs)
                return (await result if inspect.isawaitable(result) else result), None
            except Exception as error:  # a future would swap a TimeoutError for one of its own
                return None, error

        result, error = asyncio.run_coroutine_threadsafe(called(), self.loop).result()
        if error:
            raise error
        return self.wrap(result)

    def wrap(self, value):
        return Proxy(self, value) if isinstance(value, _ON_THE_LOOP) else value

    def close(self):
        async def finish():
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=5)
            await self.loop.shutdown_default_executor()

        self.call(finish)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


class Proxy:
    def __init__(self, loop, target):
        self._loop, self._target = loop, target

    def __getattr__(self, name):
        if isinstance(getattr(type(self._target), name, None), property):
            return self._loop.call(getattr, self._target, name)
        value = getattr(self._target, name)
        if not callable(value):
            return value
        return lambda *args, **kwargs: self._loop.call(value, *args, **kwargs)

    def __eq__(self, other):
        return self._target is plain(other)

    def __hash__(self):
        return hash(self._target)

    def __enter__(self):
        target = self._target
        return self._loop.call(getattr(target, "__aenter__", None) or target.__enter__)

    def __exit__(self, *exception):
        target = self._target
        return self._loop.call(getattr(target, "__aexit__", None) or target.__exit__, *exception)

    def __iter__(self):
        while (item := self._loop.call(anext, self._target, None)) is not None:
            yield item


def plain(value):
    return value._target if isinstance(value, Proxy) else value


class Blocking:
    def __getattr__(self, name):
        return getattr(iwarp, name)

    def wrap(self, value):
        return value


class Asyncio:
    def __init__(self, loop):
        self.loop, self.wrap = loop, loop.wrap

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.loop.call(getattr(iwarp.aio, name), *args, **kwargs)
