"""The `post_*` verbs, which a connection and a batch both have."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from iwarp._arguments import Buffer, Buffers
from iwarp._endpoint.queues.cq import Op
from iwarp._endpoint.queues.rq import posted_receive
from iwarp._endpoint.transport.fast_path import FastPath
from iwarp.ddp import RemoteBuffer
from iwarp.rdmap import CmpSwap, FetchAdd, Immediate, Read, Send, Write
from iwarp.rdmap._entries import FENCED, ORDERED, QUIET, Entry, read_entry, send_entry, write_entry
from iwarp.rdmap._headers import ALL_ONES
from iwarp.rdmap._work import SendWork

_SEND, _WRITE, _READ = Op.SEND, Op.WRITE, Op.READ  # an enum's members are slow to fetch


class Posting:
    """None of these waits. A list of buffers is gathered from, or scattered to, as one."""

    _fast: FastPath

    def _submit(self, sends: Sequence[SendWork | Entry], receives: Sequence[Entry]) -> None:
        raise NotImplementedError

    def _submit_entry(self, entry: Entry) -> None:
        self._submit((entry,), ())

    def _post(self, work: SendWork, context: tuple[Any, Op, bool], fence: bool) -> None:
        work.context, work.fence = context, fence
        self._submit((work,), ())

    def post_recv(self, buffer: Buffers, *, id: Any = None) -> None:
        """Offers a buffer, or a list of buffers to fill in turn, for one of the peer's Sends.

        The connection needs the option `receives="posted"`. The completion carries `id`, and its
        `length` says how much arrived.
        """
        self._submit((), (posted_receive(buffer, id),))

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
        context = id, _SEND, signalled
        flags = ORDERED + (FENCED if fence else 0) + (0 if signalled else QUIET)
        if self._fast.lent and (entry := send_entry(context, flags, data, solicited, invalidate)):
            self._submit_entry(entry)
        else:
            self._post(Send(data, solicited=solicited, invalidate=invalidate), context, fence)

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
        context = id, _WRITE, signalled
        flags = ORDERED + (FENCED if fence else 0) + (0 if signalled else QUIET)
        if self._fast.lent and (entry := write_entry(context, flags, data, remote)):
            self._submit_entry(entry)
        else:
            self._post(Write(data, remote), context, fence)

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
        context = id, _READ, signalled
        flags = ORDERED + (FENCED if fence else 0) + (0 if signalled else QUIET)
        if self._fast.reads and (entry := read_entry(context, flags, remote, into)):
            self._submit_entry(entry)
        else:
            self._post(Read(remote, into=into), context, fence)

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
        self._post(Immediate(data, solicited=solicited), (id, Op.IMMEDIATE, signalled), fence)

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
        self._post(FetchAdd(remote, value, mask=mask), (id, Op.FETCH_ADD, signalled), fence)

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
        self._post(work, (id, Op.CMP_SWAP, signalled), fence)


class Batch(Posting):
    """Collects work requests, and posts them together when its `with` block ends.

    `Connection.batch` makes one. If the block raises an exception, or the queues cannot take all of
    the work, none of it is posted.
    """

    def __init__(
        self, submit: Callable[[Sequence[SendWork | Entry], Sequence[Entry]], None], fast: FastPath
    ) -> None:
        self._submit_all, self._fast = submit, fast
        self._work: tuple[list[SendWork | Entry], list[Entry]] | None = None

    def _submit(self, sends: Sequence[SendWork | Entry], receives: Sequence[Entry]) -> None:
        if self._work is None:
            raise ValueError("a batch takes work only inside its `with` block")
        self._work[0].extend(sends)
        if receives:
            self._work[1].extend(receives)

    def _submit_entry(self, entry: Entry) -> None:
        if self._work:
            self._work[0].append(entry)
        else:
            self._submit((entry,), ())

    def __enter__(self) -> Self:
        self._work = self._work or ([], [])
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        work, self._work = self._work, None
        if work and kind is None:
            self._submit_all(*work)
