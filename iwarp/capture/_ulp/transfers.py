"""RDMA Reads and Writes, paired with the commands that advertised their STags."""

from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._records import PEER, Message
from iwarp.capture._rules import Rule
from iwarp.capture._ulp import sharing as _sharing
from iwarp.capture._ulp.parties import READABLE, WRITABLE, Buffer, Entry, Party, Span
from iwarp.capture._ulp.table import Table, title


def place(
    table: Table, owner: Party, message: Message, access: int, exact: bool
) -> tuple[Entry, Buffer] | None:
    """Takes a Write or a Read Request. If it is not `exact`, its extent is partly a guess."""
    span = message.stag or 0, message.offset or 0, message.length, access
    stag, offset, length, _ = span
    entries = owner.by_stag.get(stag)
    if entries and len(entries) == 1 and (buffer := entries[0].buffer_for(span)):
        _count(entries[0], message, span)
        return entries[0], buffer
    if entries and (found := _sharing.choose(entries, span)):
        _count(found[0], message, span)
        return found
    if entries:
        entry = next((each for each in entries if each.buffer_at(stag, offset)), entries[0])
        if _spans_buffers(entry, stag, offset, length, access):
            _count(entry, message, span)
            return entry, span
        if exact and not _is_late(table, owner, message) and _is_sure(table, owner, entry):
            _count(entry, message, None)
            table.report(message, Rule.OUTSIDE_BUFFER, _outside(entry, message, access))
    elif exact and not _is_late(table, owner, message) and table.has_all(owner):
        text = f"{_words(message)} is to no buffer that an open command has advertised"
        table.report(message, Rule.OUTSIDE_BUFFER, text)
    return None


def fetch(table: Table, owner: Party, request: Message, response: Message) -> Entry | None:
    """Takes a Read Response, whose Read Request has been placed."""
    packet, id = request.command_packet, request.command_id
    if id is None:
        return None
    response.command_packet, response.command_id = packet, id
    entry = owner.open.get(id)
    if entry and entry.command.packet != packet:
        entry = None
    if not (entry and entry.exclusive):
        entry = _sharing.end_read(owner, entry, request)
    if entry:
        command = entry.command
        response.command_packet, response.command_id = command.packet, command.id
        command.octets += request.length
        return entry
    # Without a latency the pairing is a guess, and what is cut may be handed on late.
    if response.latency is not None and not response.cut and table.has_all(owner):
        text = f"the {PEER[owner.sender]} responded to command {id:#x} of packet {packet} before"
        text += f" its Read of packet {request.packet} had brought the data"
        table.report(response, Rule.LATE_TRANSFER, text)
    return None


def _count(entry: Entry, message: Message, span: Span | None) -> None:
    """`span` is None for a transfer that is out of bounds."""
    command = entry.command
    command.transfers += 1
    message.command_packet, message.command_id = command.packet, command.id
    if span and not entry.exclusive:
        if span[3] == READABLE:
            _sharing.note_read(entry, message)
        else:
            _sharing.note_moved(entry, span)


def _spans_buffers(entry: Entry, stag: int, offset: int, length: int, access: int) -> bool:
    """Neighbouring segments of one region may be served by one transfer."""
    end = offset + length
    for named, start, size, allowed in sorted(entry.buffers):
        if named == stag and allowed & access and start <= offset < start + size:
            offset = start + size
    return offset >= end


def _is_sure(table: Table, owner: Party, entry: Entry) -> bool:
    """A command that the capture lacks may have advertised the same STag."""
    return table.has_all(owner) or (entry.exclusive and table.has_all_since(owner, entry))


def _is_late(table: Table, owner: Party, message: Message) -> bool:
    stag, offset = message.stag or 0, message.offset or 0
    for entry in reversed(owner.closed):
        command = entry.command
        if stag in command.stags and entry.buffer_at(stag, offset):
            if not _is_sure(table, owner, entry):
                return False
            message.command_packet, message.command_id = command.packet, command.id
            text = f"{_words(message)} comes after its response to {title(command)}"
            table.report(
                message, Rule.LATE_TRANSFER, f"{text}, in packet {command.response_packet}"
            )
            return True
    return False


def _words(message: Message) -> str:
    place = f"STag {message.stag:#010x} at {message.offset:#x}"
    return f"the peer's {TITLES[message.op]} of {message.length} octets for {place}"


def _outside(entry: Entry, message: Message, access: int) -> str:
    stag, command = message.stag or 0, title(entry.command)
    first = next(each for each in entry.buffers if each[0] == stag)
    _, start, size, allowed = entry.buffer_at(stag, message.offset or 0) or first
    if not allowed & access:
        use = {READABLE: "read", WRITABLE: "written"}[allowed & (READABLE | WRITABLE)]
        return f"{_words(message)} goes the wrong way: {command} advertised it to be {use}"
    return f"{_words(message)} is outside the {size} octets at {start:#x} that {command} advertised"
