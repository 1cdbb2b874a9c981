"""iSER (RFC 7145 section 9), and the iSCSI PDUs that it carries (RFC 7143 section 11)."""

import struct

from iwarp.capture._records import Message
from iwarp.capture._rules import Rule
from iwarp.capture._ulp import scsi as _scsi
from iwarp.capture._ulp.decoder import Decoder, Malformed
from iwarp.capture._ulp.parties import READABLE, WRITABLE, Buffer, Party
from iwarp.capture._ulp.private_data import Fields
from iwarp.capture._ulp.table import Table

CONTROL, HELLO, HELLO_REPLY = 1, 2, 3
HEADER_SIZE, _BOTH_HEADERS = 28, 76
_WRITE_STAG_VALID, _READ_STAG_VALID = 0x08, 0x04

_ISER = struct.Struct(">B3xIQIQ").unpack_from
# iSCSI's opcode and next three octets, its two lengths, the task's tag, and the word after that.
_ISCSI = struct.Struct(">28x4BI8xII").unpack_from
_REQUEST = struct.Struct(">52xI4xBB").unpack_from  # CmdSN, and the start of a CDB
_RESPONSE = struct.Struct(">60xI").unpack_from  # MaxCmdSN
_LOGIN_STATUS = struct.Struct(">64xH").unpack_from
_REJECTED_TAG = struct.Struct(">92xI").unpack_from
_AHS = struct.Struct(">HBxI").unpack_from  # an additional header's length, type and next word
_READ_LENGTH_AHS = 2
_IMMEDIATE, _NO_TAG = 0x40, 0xFFFFFFFF

SCSI_COMMAND, _TASK, _LOGIN, _DATA_OUT, _LOGOUT = 0x01, 0x02, 0x03, 0x05, 0x06
_TO_RESPONSE, _REJECT = 0x20, 0x3F
# Nearly every PDU has the F bit or the W bit, unless it is part of the login.
_FINAL_OR_WRITE, _LOGIN_OCTETS = 0xA0, (_IMMEDIATE | _LOGIN, _TO_RESPONSE + _LOGIN)
REQUESTS = {
    0x00: "NOP-Out",
    SCSI_COMMAND: "SCSI Command",
    _TASK: "Task Management",
    _LOGIN: "Login",
    0x04: "Text",
    _LOGOUT: "Logout",
}
OPCODES = REQUESTS | {
    _DATA_OUT: "Data-Out",
    0x10: "SNACK",
    0x20: "NOP-In",
    0x21: "SCSI Response",
    0x22: "Task Management Response",
    0x23: "Login Response",
    0x24: "Text Response",
    0x25: "Data-In",
    0x26: "Logout Response",
    0x31: "R2T",
    0x32: "Asynchronous Message",
    _REJECT: "Reject",
}
_VENDORS = {0x1C, 0x1D, 0x1E, 0x3C, 0x3D, 0x3E}
LOGIN_STATUSES = {
    0x0101: "Target moved temporarily",
    0x0102: "Target moved permanently",
    0x0200: "Initiator error",
    0x0201: "Authentication failure",
    0x0202: "Authorization failure",
    0x0203: "Not found",
    0x0204: "Target removed",
    0x0205: "Unsupported version",
    0x0206: "Too many connections",
    0x0207: "Missing parameter",
    0x0300: "Target error",
    0x0301: "Service unavailable",
    0x0302: "Out of resources",
}


def _ahead(number: int, base: int) -> int:
    """Serial number arithmetic (RFC 1982)."""
    return (number - base + (1 << 31) & 0xFFFFFFFF) - (1 << 31)


def _size(lengths: int) -> int:
    return _BOTH_HEADERS + 4 * (lengths >> 24) + (lengths & 0xFFFFFF)


def _read_length(body: bytes, lengths: int) -> int | None:
    """That of a command which both writes and reads (RFC 7143 section 11.2.2.4)."""
    at = _BOTH_HEADERS
    while at < _BOTH_HEADERS + 4 * (lengths >> 24):
        size, kind, length = _AHS(body, at)
        if kind == _READ_LENGTH_AHS:
            return int(length)
        at += 3 + size + 3 & ~3
    return None


class _Outgoing:
    """The data that a command writes."""

    __slots__ = "length", "unsolicited"

    def __init__(self, length: int, unsolicited: int) -> None:
        self.length, self.unsolicited = length, unsolicited


class Iser(Decoder):
    protocol, title, ports, head = "iser", "iSER", (3260,), 512

    def __init__(self, table: Table, asked: Fields) -> None:
        super().__init__(table, asked)
        table.stalls.shortage = "had a closed command window and so no credits"
        self._next = 0  # CmdSN
        self._most: int | None = None  # MaxCmdSN
        self._opened = False  # the window is no longer that of the login, which may be one command

    @staticmethod
    def fits(body: bytes, length: int, *, likely: bool) -> bool:
        if body[0] & 0xF3 != CONTROL << 4 or any(body[1:4]) or length < _BOTH_HEADERS:
            return False
        if likely:
            return True
        opcode, flags, _, _, lengths, _, _ = _ISCSI(body)
        is_marked = bool(flags & _FINAL_OR_WRITE) or opcode in _LOGIN_OCTETS
        return opcode & 0x3F in OPCODES and 0 <= length - _size(lengths) < 4 and is_marked

    def read(self, party: Party, message: Message, body: bytes) -> None:
        flags, write_stag, write_offset, read_stag, read_offset = _ISER(body)
        if flags >> 4 in (HELLO, HELLO_REPLY):
            return
        if flags >> 4 != CONTROL:
            raise Malformed(f"has the unknown iSER opcode {flags >> 4}")
        first, _, response, status, lengths, tag, expected = _ISCSI(body)
        opcode, size = first & 0x3F, lengths & 0xFFFFFF
        if opcode in _VENDORS:
            self._table.stop_checking(message, f"the peer uses a vendor's opcode, {opcode:#04x}")
            return
        if opcode not in OPCODES:
            raise Malformed(f"has the unknown iSCSI opcode {opcode:#04x}")
        if _size(lengths) > message.length:
            raise Malformed(f"has {message.length} octets, and its header says {_size(lengths)}")
        if opcode in REQUESTS:
            buffers: list[Buffer] = []
            if flags & _WRITE_STAG_VALID:
                buffers.append((write_stag, write_offset, expected, READABLE))
            if flags & _READ_STAG_VALID:
                length = _read_length(body, lengths) if lengths >> 24 else None
                buffers.append((read_stag, read_offset, length or expected, WRITABLE))
            self._request(party, message, body, tag, buffers, size)
        elif opcode == _DATA_OUT:
            self._table.more(party, message, tag, size)
            if (entry := party.open.get(tag)) and entry.context:
                entry.context.unsolicited += size
        elif opcode >= _TO_RESPONSE:
            if opcode == _REJECT:
                rejected, why = _REJECTED_TAG(body)[0], f"Reject, reason {response:#04x}"
                if rejected in party.peer.open:
                    self._table.respond(party, message, rejected, why, True)
                party.peer.lapse(rejected)  # if only its data was, a response is to come
            elif opcode - _TO_RESPONSE not in REQUESTS:
                self._table.more(party.peer, message, tag, size)
            elif tag != _NO_TAG:
                sense = body[_size(lengths) - size + 2 : _size(lengths)]
                outcome = _outcome(opcode - _TO_RESPONSE, response, status, body, sense)
                self._table.respond(party, message, tag, *outcome)
            self._slide(party.peer, message, _RESPONSE(body)[0], opcode != _LOGIN + _TO_RESPONSE)

    def asking(self, owner: Party, request: Message) -> None:
        """A buffer may leave out the unsolicited data, as Linux's does.

        Otherwise that data is at its start, where the target has no need to read.
        """
        for entry in owner.by_stag.get(request.stag or 0, ()):
            stag, start, _, access = entry.buffers[0]
            if (data := entry.context) and 0 <= (request.offset or 0) - start < data.unsolicited:
                entry.buffers[0] = stag, start, max(0, data.length - data.unsolicited), access

    def _request(
        self,
        party: Party,
        message: Message,
        body: bytes,
        tag: int,
        buffers: list[Buffer],
        size: int,
    ) -> None:
        table, first = self._table, body[HEADER_SIZE]
        number, *cdb = _REQUEST(body)
        if first & 0x3F == SCSI_COMMAND:
            entry = table.request(party, message, tag, _scsi.command_name(*cdb), buffers, size)
            if buffers and buffers[0][3] == READABLE:
                entry.context = _Outgoing(buffers[0][2], size)
        elif tag != _NO_TAG:
            table.request(party, message, tag, REQUESTS[first & 0x3F], buffers, 0)
        if first & 0x3F == _TASK:  # the tasks that it aborts may end without a response
            for entry in party.open.values():
                entry.may_lapse = entry.may_lapse or entry.command.id != tag
        self._next = number + (not first & _IMMEDIATE)
        if self._most is None or first & _IMMEDIATE:
            return
        if self._opened:
            table.credit(party, message, _ahead(self._most, number))
        if _ahead(number, self._most) > 0 and table.has_all(party):
            text = f"the peer sends CmdSN {number}, and the target's MaxCmdSN is {self._most}"
            table.report(message, Rule.CREDITS_EXCEEDED, text)

    def _slide(self, party: Party, message: Message, most: int, opened: bool) -> None:
        if self._most is None or not self._opened or _ahead(most, self._most) > 0:
            self._most = most
        self._opened = opened
        if opened:
            self._table.credit(party, message, _ahead(self._most, self._next) + 1)


def _outcome(
    request: int, response: int, status: int, body: bytes, sense: bytes
) -> tuple[str, bool]:
    if request == SCSI_COMMAND:
        return ("Target Failure", True) if response else _scsi.outcome(status, sense)
    if request == _LOGIN and (code := _LOGIN_STATUS(body)[0]):
        return LOGIN_STATUSES.get(code) or f"login status {code:#06x}", code >= 0x200
    if request in (_TASK, _LOGOUT) and response:
        return f"response {response}", True
    return "Success", False
