"""What a connection has in place of an engine until it is established, and for good if it fails."""

from collections.abc import Callable, Sequence

from iwarp._endpoint.engine.interface import Resources
from iwarp._endpoint.engine.queues import Completions
from iwarp._endpoint.engine.results import Completion, Message
from iwarp._endpoint.runtime.endings import afterwards
from iwarp._errors import Error
from iwarp.rdmap._connection import NOT_ESTABLISHED
from iwarp.rdmap._work import Receive, SendWork, complete


class Unconnected:
    __slots__ = ("_on_news", "_resources", "error")

    def __init__(self, resources: Resources, on_news: Callable[[], None]) -> None:
        self._resources, self._on_news = resources, on_news
        self.error: Error | None = None

    def perform(self, work: SendWork, deadline: float, /) -> None:
        if not self.error:
            raise ValueError(NOT_ESTABLISHED)
        complete(work, self.error)

    def post(self, sends: Sequence[SendWork], receives: Sequence[Receive] = (), /) -> None:
        resources, error = self._resources, self.error
        if sends and not error:
            raise ValueError(NOT_ESTABLISHED)
        if not resources.send_cq.reserve(len(sends)):
            resources.refuse("completion")
        if resources.receives and (full := resources.receives.post(receives)):
            resources.send_cq.unreserve(len(sends))
            resources.refuse(full)
        for work in sends:
            assert error
            flushed = Completion(work.context, work.op, resources.connection, 0, afterwards(error))
            resources.send_cq.push(flushed)
        self._on_news()

    def withdraw(self, work: SendWork, /) -> bool:
        return True

    def detach(self, work: SendWork, /) -> None:
        pass

    def take(self, taken: list[Message], deadline: float, view: object = None, /) -> None:
        pass

    def end_loan(self, view: memoryview, /) -> None:
        pass

    def has_message(self) -> bool:
        return False

    def poll(self, completions: Completions, deadline: float, /) -> None:
        pass

    def hand_back(self) -> None:
        pass

    def take_news(self) -> bool:
        return False
