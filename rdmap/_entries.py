"""Work as the fast path takes it: a plain tuple, which is far quicker to make than a `Work`.

An entry is (context, flags, opcode, buffer, length, stag, offset, sink_stag, stage, done,
sink_offset), and new work leaves the last three out. The context is one of:

- a `Work`, which the entry stands for;
- a tuple, the `context` of posted work that has no `Work` yet;
- a list, in which a caller expects its `Work` if the fast path does not finish it in the call;
- None, for a Send or a Read Request that the peer began.
"""

from typing import Any, TypeAlias

from iwarp._arguments import Buffers, Octets, octets
from iwarp.ddp._remote import MAX_STAG, RemoteBuffer
from iwarp.ddp._sinks import Collector, Scatter
from iwarp.ddp._sources import MAX_MESSAGE
from iwarp.ddp._stags import random_stag
from iwarp.rdmap._headers import OPERATIONS, Opcode
from iwarp.rdmap._work import (
    NULL_REMOTE,
    READ,
    SEND,
    SEND_SE,
    WRITE,
    Flush,
    Read,
    Receive,
    Send,
    SendWork,
    Work,
    Write,
    complete,
    wqe_of,
)

Entry: TypeAlias = tuple[Any, ...]

# The stages: to be reported; a Send that `recv` has yet to take; started; not started; a response
# that we owe; and the receive of a Send that is not whole.
DONE, UNREAD, BEGUN, WAITING, OWED, ARRIVING = range(6)
FENCED = 1
ORDERED = 2  # it is reported, and so only after all such work before it
FINISHED = 4
UNDER_WAY = 8  # its message is partly framed, or has partly arrived
COLLECTS = 16  # the buffer is a copy of what has come so far, and not the application's
OPAQUE = 32  # a receive that only Python can fill
QUIET = 64  # it is unsignalled, so once it is done, it need only be counted

SOLICITS = [operation.solicits for operation in OPERATIONS.values()]
INVALIDATES = [operation.invalidates for operation in OPERATIONS.values()]


# From a caller's arguments. For anything unusual there is no entry, and a `Work` judges it.


def _flat(buffer: Buffers, writable: bool) -> memoryview | None:
    if type(buffer) is bytearray:
        view = memoryview(buffer)
    elif isinstance(buffer, list | tuple):
        return None
    else:
        view = octets(buffer, writable=writable)
    return view if len(view) <= MAX_MESSAGE else None


def send_entry(
    context: object, flags: int, data: Any, solicited: bool, invalidate: RemoteBuffer | int | None
) -> Entry | None:
    opcode, stag = SEND_SE if solicited else SEND, 0
    if invalidate is not None:
        opcode += Opcode.SEND_INV - SEND
        stag = invalidate.stag if isinstance(invalidate, RemoteBuffer) else invalidate
        if type(stag) is not int or not 0 <= stag <= MAX_STAG:
            return None
    if type(data) is not bytes and (data := _flat(data, False)) is None:
        return None
    length = len(data)
    return (context, flags, opcode, data, length, stag, 0, 0) if length <= MAX_MESSAGE else None


def write_entry(context: object, flags: int, data: Any, remote: RemoteBuffer) -> Entry | None:
    if type(remote) is not RemoteBuffer:
        return None
    if type(data) is not bytes and (data := _flat(data, False)) is None:
        return None
    if (length := len(data)) > remote.length or length > MAX_MESSAGE:
        return None
    return context, flags, WRITE, data, length, remote.stag, remote.offset, 0


def read_entry(context: object, flags: int, remote: RemoteBuffer, into: Any) -> Entry | None:
    if type(remote) is not RemoteBuffer or (length := remote.length) > MAX_MESSAGE:
        return None
    if into is None:
        flags, into = flags | COLLECTS, b""
    elif (into := _flat(into, True)) is None or len(into) < length:
        return None
    return context, flags, READ, into, length, remote.stag, remote.offset, random_stag()


def flush_entry(context: object) -> Entry | None:
    return read_entry(context, FENCED * Flush.fence, NULL_REMOTE, None)


def receive_entry(context: object, into: Buffers) -> Entry:
    if (view := _flat(into, True)) is not None:
        return context, 0, SEND, view, len(view), 0, 0, 0, ARRIVING
    receive = Receive(into=into)
    receive.context = context
    return receive, OPAQUE, SEND, b"", 0, 0, 0, 0, ARRIVING


def collector_entry(context: object, limit: int) -> Entry:
    """A receive that has no buffer, and keeps its Send's octets itself."""
    return context, COLLECTS, SEND, b"", limit, 0, 0, 0, ARRIVING


# From a `Work`, and back


def entry_of(work: Work, flags: int) -> Entry | None:
    """The work as far as it has come, unless only Python can go on with it."""
    wqe, length, done = wqe_of(work), work.length, 0
    buffer: Octets | None = None
    if wqe.internal or wqe.opcode > Opcode.SEND_SE_INV:
        return None
    if isinstance(work, SendWork):
        stage = BEGUN if wqe.begun else WAITING
        flags |= FENCED * bool(work.fence) | UNDER_WAY * bool(wqe.message) | FINISHED * work.done
    else:
        stage, length = ARRIVING, min(wqe.sink.capacity, MAX_MESSAGE)
    if work.done or (stage == BEGUN and wqe.opcode != READ and not wqe.message):
        buffer, length = b"", 0
    elif stage != ARRIVING and wqe.opcode != READ:
        buffer, done = wqe.source.whole, wqe.message.done if wqe.message else 0
    elif isinstance(wqe.sink, Collector):
        flags, buffer, done = flags | COLLECTS, wqe.sink.data(), wqe.sink.length
    elif isinstance(wqe.sink, Scatter):
        buffer, done = wqe.sink.whole, wqe.sink.length
    if buffer is None:
        return None
    fields = wqe.opcode, buffer, length, wqe.stag, wqe.offset, wqe.sink_stag
    return work, flags, *fields, stage, done, 0


def work_of(entry: Entry) -> SendWork:
    """The `Work` of a send queue's entry, which is made now if it has none."""
    context, flags, opcode, buffer, length, stag, offset, sink_stag = entry[:8]
    if isinstance(context, SendWork):
        return context
    work: SendWork
    if opcode == READ and flags & FENCED and isinstance(context, list):
        work = Flush()
    elif opcode == READ:
        work = Read(RemoteBuffer(stag, offset, length), into=None if flags & COLLECTS else buffer)
    elif opcode == WRITE:
        work = Write(buffer, RemoteBuffer(stag, offset, length))
    else:
        invalidate = stag if INVALIDATES[opcode] else None
        work = Send(buffer, solicited=SOLICITS[opcode], invalidate=invalidate)
    work.fence, wqe_of(work).sink_stag = bool(flags & FENCED), sink_stag
    if isinstance(context, list):
        context[:] = [work]
    else:
        work.context = context
    return work


def receive_of(entry: Entry) -> Receive:
    """The `Receive` of a posted receive's entry."""
    if isinstance(context := entry[0], Receive):
        return context
    receive = Receive(limit=entry[4]) if entry[1] & COLLECTS else Receive(into=entry[3])
    receive.context = context
    return receive


def catch_up(work: Work, entry: Entry) -> None:
    """Gives a `Work` what the fast path has done for it."""
    _, flags, opcode, buffer, _, stag, _, _, stage, done, _ = entry
    if work.done:
        return
    if opcode == READ or isinstance(work, Receive):
        wqe_of(work).sink.resume(done, buffer)
    if isinstance(work, Receive) and stage != ARRIVING:
        work.solicited = SOLICITS[opcode]
        work.invalidated = stag if INVALIDATES[opcode] else None
    if flags & FINISHED or stage in (DONE, UNREAD):
        complete(work, None)
