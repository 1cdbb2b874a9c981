"""The `post_*` verbs, which a connection and a batch both have."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from iwarp._arguments import Buffer, Buffers
from iwarp._endpoint.queues.rq import posted_receive
from iwarp._pins import unpin, unpins
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Receive, Send, Write
from iwarp.rdmap._headers import ALL_ONES
from iwarp.rdmap._work import SendWork

_ONLY_INSIDE = "a batch takes work only inside its `with` block"


class Posting:
    """None of these waits. A list of buffers is gathered from, or scattered to, as one."""

    def _post(self, work: SendWork, id: Any, signalled: bool, fence: bool) -> None:
        raise NotImplementedError

    def _post_receive(self, receive: Receive) -> None:
        raise NotImplementedError

    @unpins
    def post_recv(self, buffer: Buffers, *, id: Any = None) -> None:
        """Offers a buffer, or a list of buffers to fill in turn, for one of the peer's Sends.

        The connection needs the option `receives="posted"`. The completion carries `id`, and its
        `length` says how much arrived.
        """
        self._post_receive(posted_receive(buffer, id))

    def post_send(
        self,
        data: Buffers,
        *,
        id: Any = None,
        solicited: bool = False,
        invalidate: RemoteBuffer | int | None = None,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Queues a Send of `data`, and returns without waiting. See `send` for its arguments.

        These hold for every `post_*` method. The completion carries `id`, which can be any object.
        Leave the buffers alone until that completion has come. With `signalled=False`, there is a
        completion only if the work is flushed, and the work is done once later work has completed.
        With `fence=True`, the work starts only when all earlier Reads and atomics have been
        answered. A full queue raises `QueueFull`.
        """
        try:
            self._post(Send(data, solicited=solicited, invalidate=invalidate), id, signalled, fence)
        except BaseException as error:
            del data
            unpin(error)
            raise

    def post_write(
        self,
        data: Buffers,
        remote: RemoteBuffer,
        *,
        id: Any = None,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Queues a Write of `data` to the start of `remote`, and returns without waiting.

        It completes when TCP has taken the data. See `post_send` for the other arguments.
        """
        try:
            self._post(Write(data, remote), id, signalled, fence)
        except BaseException as error:
            del data
            unpin(error)
            raise

    def post_read(
        self,
        remote: RemoteBuffer,
        into: Buffers,
        *,
        id: Any = None,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Queues a Read of all of `remote` into a buffer or list of buffers, and does not wait.

        It completes when the data has arrived. A Read that is posted beyond the ORD is no error: it
        waits in the queue, with all work behind it, until an earlier Read has been answered. See
        `post_send` for the other arguments.
        """
        if into is None:
            raise TypeError("post_read() needs a buffer to read into")
        try:
            self._post(Read(remote, into=into), id, signalled, fence)
        except BaseException as error:
            del into
            unpin(error)
            raise

    @unpins
    def post_immediate(
        self,
        data: Buffer,
        *,
        id: Any = None,
        solicited: bool = False,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Queues exactly 8 octets of Immediate Data, and returns without waiting.

        A Write followed by this is what the verbs call a Write with immediate. See `post_send` for
        the other arguments.
        """
        self._post(Immediate(data, solicited=solicited), id, signalled, fence)

    def post_fetch_add(
        self,
        remote: RemoteBuffer,
        value: int,
        *,
        mask: int = 0,
        id: Any = None,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Queues a `fetch_add`, and returns without waiting.

        The completion's `original` is the old value. See `post_send` for the other arguments.
        """
        self._post(FetchAdd(remote, value, mask=mask), id, signalled, fence)

    def post_cmp_swap(
        self,
        remote: RemoteBuffer,
        compare: int,
        swap: int,
        *,
        compare_mask: int = ALL_ONES,
        swap_mask: int = ALL_ONES,
        id: Any = None,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Queues a `cmp_swap`, and returns without waiting.

        The completion's `original` is the old value. See `post_send` for the other arguments.
        """
        work = CmpSwap(remote, compare, swap, compare_mask=compare_mask, swap_mask=swap_mask)
        self._post(work, id, signalled, fence)


class Batch(Posting):
    """Collects work requests, and posts them together when its `with` block ends.

    `Connection.batch` makes one. If the block raises an exception, or the queues cannot take all of
    the work, none of it is posted.
    """

    def __init__(self, submit: Callable[[Sequence[SendWork], Sequence[Receive]], None]) -> None:
        self._submit = submit
        self._sends: list[SendWork] = []
        self._receives: list[Receive] = []
        self._is_open = False

    def _post(self, work: SendWork, id: Any, signalled: bool, fence: bool) -> None:
        if not self._is_open:
            raise ValueError(_ONLY_INSIDE)
        work.context, work.signalled, work.fence = id, signalled, fence
        self._sends.append(work)

    def _post_receive(self, receive: Receive) -> None:
        if not self._is_open:
            raise ValueError(_ONLY_INSIDE)
        self._receives.append(receive)

    def __enter__(self) -> Self:
        self._is_open = True
        return self

    @unpins
    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        sends, receives = self._sends, self._receives
        self._sends, self._receives, self._is_open = [], [], False
        if kind is None:
            self._submit(sends, receives)
