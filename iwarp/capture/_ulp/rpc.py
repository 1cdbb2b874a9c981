"""RPC-over-RDMA version 1 (RFC 8166), and the headers of RPC itself (RFC 5531)."""

import struct
from contextlib import suppress
from typing import NamedTuple

from iwarp.capture._records import Message, Sender
from iwarp.capture._rules import Rule
from iwarp.capture._ulp import nfs as _nfs
from iwarp.capture._ulp.decoder import Decoder, Malformed
from iwarp.capture._ulp.parties import HOLDS_HEADER, READABLE, WRITABLE, Buffer, Entry, Party
from iwarp.capture._ulp.private_data import RPC, Fields
from iwarp.capture._ulp.table import Table
from iwarp.capture._ulp.xdr import Reader

RDMA_MSG, RDMA_NOMSG, RDMA_MSGP, RDMA_DONE, RDMA_ERROR = range(5)
PROCEDURES = dict(enumerate(["RDMA_MSG", "RDMA_NOMSG", "RDMA_MSGP", "RDMA_DONE", "RDMA_ERROR"]))
ERRORS = {1: "ERR_VERS", 2: "ERR_CHUNK"}

_HEADER = struct.Struct(">4I")  # XID, version, credits, procedure
_SEGMENT = struct.Struct(">IIQ")  # handle, length, offset
_START = struct.Struct(">II")  # of the RPC message: the XID again, and call or reply
_OPENINGS = (0, 2), (1, 0), (1, 1)
_CALL = struct.Struct(">5I")  # RPC's version, program, version, procedure, credential's flavor
_GSS_SERVICE = struct.Struct(">16xI")  # in a credential (RFC 2203 section 5)
_GSS, _INTEGRITY, _PRIVACY = 6, 2, 3
_ACCEPTED = "SUCCESS PROG_UNAVAIL PROG_MISMATCH PROC_UNAVAIL GARBAGE_ARGS SYSTEM_ERR"
_ACCEPT_STATUSES = dict(enumerate(_ACCEPTED.split()))
_REJECT_STATUSES = {0: "RPC_MISMATCH", 1: "AUTH_ERROR"}


class _Call(NamedTuple):
    procedure: _nfs.Procedure | None = None
    service: int = 0  # of RPCSEC_GSS
    reply: bytes = b""  # the start of the Reply chunk


def _boolean(reader: Reader) -> bool:
    if (value := reader.word()) > 1:
        raise Malformed(f"has {value:#x} in its chunk lists, where 0 or 1 belongs")
    return bool(value)


def _segment(reader: Reader, access: int) -> Buffer:
    stag, length, offset = reader.unpack(_SEGMENT)
    return stag, offset, length, access


def _chunks(reader: Reader) -> list[Buffer]:
    """The Read list, the Write list and the Reply chunk (RFC 8166 section 4.3)."""
    buffers: list[Buffer] = []
    while _boolean(reader):
        first = not reader.word() and not buffers  # at position zero is the call itself
        buffers.append(_segment(reader, READABLE | HOLDS_HEADER * first))
    while _boolean(reader):
        buffers += [_segment(reader, WRITABLE) for _ in range(reader.word())]
    if _boolean(reader):
        buffers += [
            _segment(reader, WRITABLE | HOLDS_HEADER * (not n)) for n in range(reader.word())
        ]
    return buffers


class Rpc(Decoder):
    protocol, title, ports, transfer_head = "rpc", RPC, (20049,), 2048

    def __init__(self, table: Table, asked: Fields) -> None:
        super().__init__(table, asked)
        table.repeats_ids, table.reuses_ids = True, False
        # The latest grant to each party, and the highest: calls may be under way when it falls.
        self._grants: dict[Sender, tuple[int, int]] = {}

    @staticmethod
    def fits(body: bytes, length: int, *, likely: bool) -> bool:
        reader = Reader(body)
        xid, version, credits, kind = reader.unpack(_HEADER)
        if version != 1 or kind > RDMA_ERROR or likely:
            return version == 1 and kind <= RDMA_ERROR
        _chunks(reader)
        if kind != RDMA_MSG:
            return False
        # A call goes on with RPC's version, and a reply with whether the call was accepted.
        again, direction = reader.unpack(_START)
        return bool(credits) and again == xid and (direction, reader.word()) in _OPENINGS

    def read(self, party: Party, message: Message, body: bytes) -> None:
        reader = Reader(body)
        xid, version, credits, kind = reader.unpack(_HEADER)
        if kind == RDMA_ERROR:  # which is the same in every version
            error = reader.word()
            status = ERRORS.get(error, f"RDMA_ERROR {error}")
            self._table.respond(party, message, xid, status, True)
            self._grant(party.peer, message, credits)
            return
        if version != 1:
            raise Malformed(f"has version {version}, not 1")
        if kind > RDMA_ERROR:
            raise Malformed(f"has the unknown procedure {kind}")
        if kind == RDMA_DONE:
            return
        reader.skip(8 * (kind == RDMA_MSGP))
        buffers = _chunks(reader)
        if kind == RDMA_NOMSG:
            if not buffers:
                raise Malformed("is RDMA_NOMSG, and has no chunk to hold the RPC message")
            is_reply = not buffers[0][3] & READABLE
        else:
            again, direction = reader.unpack(_START)
            if again != xid:
                raise Malformed(f"has XID {xid:#x}, and the RPC message in it has {again:#x}")
            if direction > 1:
                raise Malformed(f"holds an RPC message of type {direction}, not a call or a reply")
            is_reply = bool(direction)
        inline = None if kind == RDMA_NOMSG else reader
        if is_reply:
            try:
                self._reply(party, message, xid, inline, chunked=any(each[2] for each in buffers))
            finally:
                self._grant(party.peer, message, credits)
        else:
            entry = self._table.request(party, message, xid, "RPC call", buffers, 0)
            entry.context = _Call()
            self._spend(party, message)
            if inline:
                self._call(entry, inline)

    def fetched(self, entry: Entry, message: Message, body: bytes) -> None:
        if message.op == "write":
            entry.context = entry.context._replace(reply=body)
        else:
            with suppress(struct.error, Malformed):  # only the start of it is kept
                self._call(entry, Reader(body, _START.size))

    def _call(self, entry: Entry, reader: Reader) -> None:
        rpc_version, program, version, number, flavor = reader.unpack(_CALL)
        if rpc_version != 2:
            raise Malformed(f"holds a call of RPC version {rpc_version}, not 2")
        command, procedure = entry.command, _nfs.Procedure(program, version, number)
        command.name, entry.context = procedure.name(), _Call(procedure)
        service = _GSS_SERVICE.unpack_from(reader.data, reader.at)[0] if flavor == _GSS else 0
        entry.context = _Call(procedure, service)
        reader.skip_opaque()
        if _reaches_body(reader, service):
            command.name, octets = procedure.arguments(reader)
            if not any(buffer[3] & READABLE for buffer in entry.buffers):
                command.octets += octets

    def _reply(
        self, party: Party, message: Message, xid: int, reader: Reader | None, *, chunked: bool
    ) -> None:
        entry = party.peer.open.get(xid)
        call: _Call = entry.context if entry else _Call()
        status, failed, octets = None, False, 0
        try:
            if reader:
                status, failed, octets = _results(reader, call)
            else:
                with suppress(struct.error):
                    status, failed, _ = _results(Reader(call.reply, _START.size), call)
        finally:  # it has been answered, even if the answer cannot be read
            self._table.respond(party, message, xid, status, failed, 0 if chunked else octets)

    def _spend(self, party: Party, message: Message) -> None:
        table, count = self._table, len(party.open)
        # Until the first reply there is one credit (RFC 8166 section 3.3.3).
        latest, highest = self._grants.get(party.sender, (None, 1))
        if latest is not None:
            table.credit(party, message, latest - count)
        first_callback = latest is None and party.peer.sender in self._grants
        if count == highest + 1 and not first_callback and table.has_all(party):
            text = f"the peer has {count} calls outstanding, and its credits allow {highest}"
            table.report(message, Rule.CREDITS_EXCEEDED, text)

    def _grant(self, party: Party, message: Message, credits: int) -> None:
        _, highest = self._grants.get(party.sender, (0, 1))
        self._grants[party.sender] = credits, max(credits, highest)
        self._table.credit(party, message, credits - len(party.open))


def _reaches_body(reader: Reader, service: int) -> bool:
    """Passes over a verifier, and over what RPCSEC_GSS puts before arguments and results."""
    reader.skip(4)
    reader.skip_opaque()
    reader.skip(8 * (service == _INTEGRITY))
    return service != _PRIVACY


def _results(reader: Reader, call: _Call) -> tuple[str | None, bool, int]:
    if reader.word():
        reason = reader.word()
        return _REJECT_STATUSES.get(reason, f"MSG_DENIED {reason}"), True, 0
    _reaches_body(reader, 0)
    if code := reader.word():
        return _ACCEPT_STATUSES.get(code, f"RPC status {code}"), True, 0
    if not call.procedure or call.service == _PRIVACY:
        return None, False, 0
    reader.skip(8 * (call.service == _INTEGRITY))
    return call.procedure.results(reader)
