"""SMB Direct (MS-SMBD section 2.2): credits, and SMB2 messages cut into fragments."""

import struct

from iwarp.capture._records import PEER, Message
from iwarp.capture._rules import Rule
from iwarp.capture._ulp import smb2 as _smb2
from iwarp.capture._ulp.decoder import Decoder, Malformed
from iwarp.capture._ulp.parties import Entry, Party
from iwarp.capture._ulp.private_data import SMB, SMB_PORTS, Fields
from iwarp.capture._ulp.table import Table

VERSIONS = b"\0\1\0\1"  # the lowest and the highest, with which a negotiation begins
DATA_OFFSET = 24

_GRANT = struct.Struct("<10xHI").unpack_from  # of a Negotiate Response: credits and status
# Credits granted, a reserved field, the octets in later fragments, and where this one's are.
_DATA = struct.Struct("<2xH2xHIII").unpack_from
_MAX_HELD = 8192  # of an SMB2 request that is not yet whole enough to read
_MAX_RESPONSES = 256  # in one compound message
_MAX_DISKS = 1024
_ON_PIPES = _smb2.READ, _smb2.WRITE, _smb2.IOCTL


class _Waiting:
    """What is known of an open command beyond what other protocols have."""

    __slots__ = "async_id", "cancelled", "may_be_on_pipe"

    def __init__(self, *, may_be_on_pipe: bool) -> None:
        self.may_be_on_pipe = may_be_on_pipe
        self.async_id: int | None = None  # once the server has put it off
        self.cancelled = False


def _to_cancel(party: Party, header: _smb2.Header) -> Entry | None:
    """After an interim response, the AsyncId names it (MS-SMB2 section 3.2.4.24)."""
    if header.is_async:
        for entry in party.open.values():
            if entry.context.async_id == header.async_id:
                return entry
    return party.open.get(header.id)


class _Direction:
    def __init__(self) -> None:
        self.credits = 0
        self.begun = False
        self.forget()

    def forget(self) -> None:
        self.remaining: int | None = None  # of the message under way, if that is known
        self.skip: int | None = None  # how far on its next header is, if it has another
        self.held = b""
        self.current: tuple[bool, int] | None = None  # whether it is a response, and to what
        self.responses: list[tuple[_smb2.Header, int]] = []  # which end with the last fragment


class SmbDirect(Decoder):
    protocol, title, ports = "smbd", SMB, SMB_PORTS

    def __init__(self, table: Table, asked: Fields) -> None:
        super().__init__(table, asked)
        table.reuses_ids = False
        self._directions = {sender: _Direction() for sender in PEER}
        self._told = False  # of encryption
        self._disks: set[int | None] = set()  # the trees that are known to hold files

    @staticmethod
    def fits(body: bytes, length: int, *, likely: bool) -> bool:
        if body.startswith(VERSIONS) and (likely or (length == 20 and not any(body[4:6]))):
            return True
        granted, reserved, remaining, offset, size = _DATA(body)
        if length == 20:  # it only grants credits
            return likely and bool(granted) and not (reserved or remaining or size)
        if reserved or offset != DATA_OFFSET or offset + size != length:
            return False
        return likely or bool(size and remaining) or body[offset + 1 : offset + 4] == b"SMB"

    def missed(self, party: Party) -> None:
        self._directions[party.sender].forget()

    def read(self, party: Party, message: Message, body: bytes) -> None:
        table, own = self._table, self._directions[party.sender]
        first, own.begun = not own.begun, True
        if first and (message.msn or 0) <= 2 and body.startswith(VERSIONS):  # 1 may be the RTR's
            own.remaining = 0
            if party.sender == "responder":
                self._negotiated(party, message, body)
            return
        granted, _, remaining, offset, size = _DATA(body)
        peer = self._directions[party.peer.sender]
        own.credits, peer.credits = own.credits - 1, peer.credits + granted
        if own.credits == -1 and table.has_all(party):
            table.report(message, Rule.CREDITS_EXCEEDED, "the peer sends without a credit")
        table.credit(party.peer, message, peer.credits)
        try:
            if size and not (offset >= 20 and offset + size <= message.length):
                text = f"puts {size} octets at offset {offset}, and has {message.length} in all"
                raise Malformed(text)
            if size:
                self._fragment(party, message, body[offset : offset + size], size, remaining)
        finally:
            table.credit(party, message, own.credits)

    def _negotiated(self, party: Party, message: Message, body: bytes) -> None:
        self._directions[party.peer.sender].credits, status = _GRANT(body)
        if status:
            text = f"SMB Direct's negotiation failed: {_smb2.status_name(status)}"
            self._table.report(message, Rule.COMMAND_FAILED, text)

    def _fragment(
        self, party: Party, message: Message, data: bytes, size: int, remaining: int
    ) -> None:
        own = self._directions[party.sender]
        if own.remaining and own.remaining != size + remaining:
            raise Malformed(f"leaves {size + remaining} octets, where {own.remaining} were due")
        if own.remaining == 0 or (own.remaining is None and data[1:4] == b"SMB"):
            own.skip = 0
            if data.startswith((_smb2.ENCRYPTED, _smb2.COMPRESSED)):
                self._hidden(own, message)
        elif own.remaining is None:  # the capture lacks the start of this message
            self._table.doubt()
        elif own.current:
            is_response, id = own.current
            self._table.more(party.peer if is_response else party, message, id)
        own.remaining = remaining
        try:
            self._headers(party, message, data, size)
        except struct.error:
            if len(data) == size:
                raise
            own.skip, own.held = None, b""  # the capture has cut it
            self._table.doubt()
        if not remaining:
            responses = own.responses
            own.forget()
            own.remaining = 0
            for header, octets in responses:
                outcome = _smb2.status_name(header.status), self._failed(party, header), octets
                self._table.respond(party, message, header.id, *outcome, alone=len(responses) == 1)

    def _failed(self, party: Party, header: _smb2.Header) -> bool:
        if header.status != _smb2.CANCELLED:
            return header.failed
        entry = party.peer.open.get(header.id)
        if not entry or not self._table.has_all_since(party, entry):
            return False  # the CANCEL may be among what the capture lacks
        return not entry.context.cancelled

    def _hidden(self, own: _Direction, message: Message) -> None:
        own.skip = None
        self._table.doubt()
        if not self._told:
            self._told = True
            text = "the peer's SMB2 messages are encrypted or compressed, so they are not listed"
            self._table.report(message, Rule.ENCRYPTED, text)

    def _headers(self, party: Party, message: Message, data: bytes, size: int) -> None:
        """Follows a compound message's chain of headers, which fragments may cut anywhere."""
        own = self._directions[party.sender]
        whole = len(data) == size
        data, size, own.held = own.held + data, len(own.held) + size, b""
        while own.skip is not None and own.skip < size:
            pdu = data[own.skip :]
            try:
                header = _smb2.header(pdu)
                found = _smb2.data(header, pdu)
            except struct.error:
                if whole and own.remaining and len(pdu) < _MAX_HELD:
                    own.skip, own.held = 0, pdu
                    return
                if whole or len(pdu) < _smb2.HEADER_SIZE:
                    raise
                header, found = _smb2.header(pdu), _smb2.Data(buffers=None)
            own.skip = own.skip + header.next if header.next else None
            if _smb2.connects_disk(header, pdu) and len(self._disks) < _MAX_DISKS:
                self._disks.add(header.tree)
            self._take(party, message, header, found)
        if own.skip is not None:
            own.skip -= size
            if not own.remaining:
                raise Malformed("ends before the SMB2 header that NextCommand points to")

    def _take(self, party: Party, message: Message, header: _smb2.Header, data: _smb2.Data) -> None:
        table, own = self._table, self._directions[party.sender]
        own.current = header.is_response, header.id
        if header.is_response:
            if message.command_id is None:
                table.more(party.peer, message, header.id)
            if header.status == _smb2.PENDING:
                if entry := party.peer.open.get(header.id):
                    entry.context.async_id = header.async_id
                    # A pipe's other end may take for ever to write, or to read.
                    entry.patient = entry.context.may_be_on_pipe
            elif header.id != _smb2.UNSOLICITED:
                if len(own.responses) < _MAX_RESPONSES:
                    own.responses.append((header, data.octets))
                else:
                    why = f"the peer sends over {_MAX_RESPONSES} responses in one message"
                    table.stop_checking(message, why)
        elif header.command == _smb2.CANCEL:  # it has no response of its own
            if entry := _to_cancel(party, header):
                entry.context.cancelled = True
                table.more(party, message, entry.command.id)
        else:
            buffers = list(data.buffers or ())
            entry = table.request(party, message, header.id, header.name, buffers, data.octets)
            entry.exclusive = data.invalidate
            is_file = bool(buffers) or header.tree in self._disks
            entry.context = _Waiting(may_be_on_pipe=header.command in _ON_PIPES and not is_file)
            if data.buffers is None:
                why = f"the peer's {header.name} {header.id:#x} uses an unknown channel"
                table.stop_checking(message, why)
