"""Which command a transfer serves, when several open commands advertise the same memory.

Linux with `register_always=N`, and SPDK, have one STag for all memory, so writing one page to many
blocks names that page in many commands. Nothing in a transfer tells them apart. It is counted for
the oldest command that has not yet moved that range, and each response then corrects the guess.
"""

from collections.abc import Iterator

from iwarp.capture._records import Message
from iwarp.capture._ulp.parties import READABLE, WRITABLE, Buffer, Entry, Party, Span

MAX_SPANS = 32  # of one command, the latest are remembered


def span_of(message: Message, access: int) -> Span:
    return message.stag or 0, message.offset or 0, message.length, access


def choose(entries: list[Entry], span: Span) -> tuple[Entry, Buffer] | None:
    """A buffer that the transfer fills exactly is likelier than a larger one."""
    larger = again = None
    for entry in entries:
        if buffer := entry.buffer_for(span):
            if _overlaps(span, entry.moved) or _overlaps(span, _pending(entry)):
                again = again or (entry, buffer)
            elif buffer[2] == span[2]:
                return entry, buffer
            else:
                larger = larger or (entry, buffer)
    return larger or again


def note_read(entry: Entry, request: Message) -> None:
    entry.reading = (*entry.reading[1 - MAX_SPANS :], request)


def note_moved(entry: Entry, span: Span) -> None:
    entry.moved = (*entry.moved[1 - MAX_SPANS :], span)


def end_read(owner: Party, guess: Entry | None, request: Message) -> Entry | None:
    """The open command that now waits for this Read, which may no longer be the first guess."""
    entries = owner.by_stag.get(request.stag or 0, [])
    for entry in [guess, *entries] if guess else entries:
        if entry.reading and any(each is request for each in entry.reading):
            _forget_read(entry, request)
            note_moved(entry, span_of(request, READABLE))
            return entry
    return guess


def settle(owner: Party, entry: Entry, *, failed: bool) -> None:
    """Takes a command that has just been answered, and is no longer among the open ones."""
    moved = sum(span[2] for span in entry.moved)
    if not (failed or entry.reading) and moved >= sum(buffer[2] for buffer in entry.buffers):
        return
    rivals = [each for stag in entry.command.stags for each in owner.by_stag.get(stag, ())]
    if failed:  # it may have moved nothing, and a failed read returns no data
        for span in entry.moved:
            if span[3] == WRITABLE and (heir := _heir(rivals, span)):
                _move(span, entry, heir)
    else:
        for rival in rivals:
            for span in rival.moved:
                if entry.buffer_for(span) and not _overlaps(span, entry.moved):
                    _move(span, rival, entry)
    for request in entry.reading:
        span = span_of(request, READABLE)
        if (failed or _overlaps(span, entry.moved)) and (heir := _heir(rivals, span)):
            _forget_read(entry, request)
            note_read(heir, request)
            entry.command.transfers -= 1
            heir.command.transfers += 1


def _pending(entry: Entry) -> Iterator[Span]:
    return (span_of(request, READABLE) for request in entry.reading)


def _overlaps(span: Span, others: tuple[Span, ...] | Iterator[Span]) -> bool:
    stag, offset, length, _ = span
    return any(named == stag and -length < offset - at < size for named, at, size, _ in others)


def _heir(rivals: list[Entry], span: Span) -> Entry | None:
    found = choose(rivals, span)
    return found[0] if found else None


def _forget_read(entry: Entry, request: Message) -> None:
    entry.reading = tuple(each for each in entry.reading if each is not request)


def _move(span: Span, giver: Entry, taker: Entry) -> None:
    giver.moved = tuple(each for each in giver.moved if each is not span)
    note_moved(taker, span)
    giver.command.transfers -= 1
    giver.command.octets -= span[2]
    taker.command.transfers += 1
    taker.command.octets += span[2]
