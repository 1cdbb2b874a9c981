"""One connection's upper layer: which protocol it is, and where each message goes."""

import struct
from collections.abc import Callable
from contextlib import suppress

from iwarp.capture._rdmap.assembly import HEAD, Assembly, Heads
from iwarp.capture._records import PEER, Command, Message, Record, Sender, Stamp, Startup
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import Delays
from iwarp.capture._ulp import transfers as _transfers
from iwarp.capture._ulp.decoder import Decoder, Malformed
from iwarp.capture._ulp.iser import Iser
from iwarp.capture._ulp.nvme import Nvme
from iwarp.capture._ulp.parties import HOLDS_HEADER, READABLE, WRITABLE, Party
from iwarp.capture._ulp.private_data import NVME, RPC, Fields
from iwarp.capture._ulp.rpc import Rpc
from iwarp.capture._ulp.smbd import SmbDirect
from iwarp.capture._ulp.stalls import Report
from iwarp.capture._ulp.table import Table
from iwarp.ddp._untagged import MSN_MASK

DECODERS: dict[str, type[Decoder]] = {each.protocol: each for each in (Nvme, Rpc, SmbDirect, Iser)}
MAX_UNRECOGNISED = 256  # Sends, after which the protocol is taken for none of these

_ANNOUNCED = {NVME: Nvme, RPC: Rpc}  # SMB Direct's private data is only two small numbers


class Upper:
    """`ports` are the responder's, and the initiator's in case the two have been mistaken."""

    def __init__(
        self,
        connection: int,
        protocol: str | None,
        ports: tuple[int, int],
        delays: dict[Sender, Delays],
        heads: Heads,
        emit: Callable[[Record], None],
        report: Report,
    ) -> None:
        self._ports, self._heads, self._emit, self._report = ports, heads, emit, report
        self._table = Table(connection, delays)
        self._parties, self.results = self._table.parties, self._table.results
        self.stalls = self._table.stalls
        self._chosen = DECODERS[protocol] if protocol else None
        self._asked: Fields = {}
        self._depths: dict[Sender, tuple[int, int]] = {}  # IRD and ORD
        self._unrecognised = 0
        self.decoder: Decoder | None = None
        heads.untagged = Decoder.head

    @property
    def has_given_up(self) -> bool:
        return self._unrecognised >= MAX_UNRECOGNISED

    def startup(self, frame: Startup) -> None:
        said = frame.application or {}
        self._parties[frame.sender].deaf = False
        if frame.sender == "initiator":
            self._asked = said
        self._chosen = self._chosen or _ANNOUNCED.get(said.get("protocol", ""))
        if frame.ird is not None and frame.ord is not None:
            self._depths[frame.sender] = frame.ird, frame.ord
        elif "ird" in said:
            self._depths[frame.sender] = said["ird"], said["ord"]
        if len(self._depths) == 2:
            for sender, party in self._parties.items():
                party.ord = min(self._depths[sender][1], self._depths[PEER[sender]][0])

    def lost(self, sender: Sender) -> None:
        self._parties[sender].deaf = True

    def send(self, assembly: Assembly) -> None:
        """Takes any message of the Send queue."""
        message, table, decoder = assembly.message, self._table, self.decoder
        party = self._parties[message.sender]
        if message.msn != party.due:
            table.gap(party)
            self._missed(party)
        party.due, party.deaf = (message.msn or 0) + 1 & MSN_MASK, False
        if not (message.length or message.cut) or message.op[0] != "s":  # an RTR, or Immediate Data
            return
        if message.damaged:
            self._missed(party)
            return
        if not (decoder := decoder or self._recognise(assembly)):
            if message.cut:
                self._missed(party)
            return
        table.ended = assembly.ended
        try:
            decoder.read(party, message, assembly.body)
        except (Malformed, struct.error) as error:
            self._missed(party)
            ran_short = isinstance(error, struct.error)
            if not (message.cut or (ran_short and len(assembly.body) < message.length)):
                why = f"of {message.length} octets ends inside a header" if ran_short else error
                text = f"the peer's {decoder.title} message {why}"
                table.report(message, Rule.MALFORMED_COMMAND, text)

    def write(self, assembly: Assembly, whole: bool) -> None:
        """`whole` says that the capture has all of the sender's FPDU headers."""
        message = assembly.message
        party = self._parties[message.sender]
        exact = not (message.damaged or assembly.abandoned) and (whole or not message.cut)
        if found := _transfers.place(self._table, party.peer, message, WRITABLE, exact):
            entry, (_, start, _, flags) = found
            entry.command.octets += message.length
            if flags & HOLDS_HEADER and start == message.offset and self.decoder:
                self.decoder.fetched(entry, message, assembly.body)

    def read_request(self, message: Message, outstanding: int) -> None:
        party = self._parties[message.sender]
        if message.length and self.decoder:
            self.decoder.asking(party.peer, message)
            found = _transfers.place(
                self._table, party.peer, message, READABLE, not message.damaged
            )
            if found and party.reads.total and outstanding:
                found[0].ord_wait = party.reads.total - found[0].ord_mark
        if 0 < party.ord <= outstanding and not party.reads.since:
            party.reads.since = Stamp(message.packet, message.time)

    def read_response(self, assembly: Assembly) -> None:
        message, request = assembly.message, assembly.request
        party = self._parties[message.sender]
        if party.peer.reads.since:
            party.peer.reads.end(Stamp(message.last_packet, assembly.ended))
        if not request or not (entry := _transfers.fetch(self._table, party, request, message)):
            return
        entry.read_wait += message.latency or 0.0
        stag, start, _, flags = entry.buffers[0]
        if not (flags & HOLDS_HEADER and self.decoder):
            return
        if (stag, start, message.offset) == (request.stag, request.offset, request.sink_offset):
            self.decoder.fetched(entry, message, assembly.body)

    def flush(self) -> None:
        for result in self.results:
            if isinstance(result, Command):
                self._emit(result)
            else:
                self._report(*result)
        self.results.clear()

    def finish(self, last: Stamp) -> None:
        if self.decoder:
            self._table.finish(last)
            self.flush()

    def _missed(self, party: Party) -> None:
        self._table.doubt()
        if self.decoder:
            self.decoder.missed(party)

    def _recognise(self, assembly: Assembly) -> Decoder | None:
        if self.has_given_up:
            return None
        if not (kind := self._chosen or self._by_shape(assembly.body, assembly.message.length)):
            self._unrecognised += 1
            if self.has_given_up:
                self._heads.untagged = HEAD
            return None
        if self._unrecognised:
            why = f"Sends before this one of the peer's were not recognised as {kind.title}"
            self._table.stop_checking(assembly.message, why)
        self._table.protocol = kind.protocol
        self._heads.untagged, self._heads.tagged = kind.head, kind.transfer_head
        asked = self._asked if self._asked.get("protocol") == kind.title else {}
        self.decoder = kind(self._table, asked)
        return self.decoder

    def _by_shape(self, body: bytes, length: int) -> type[Decoder] | None:
        for likely in False, True:
            for kind in DECODERS.values():
                if not likely or any(port in kind.ports for port in self._ports):
                    with suppress(struct.error, IndexError, Malformed):
                        if kind.fits(body, length, likely=likely):
                            return kind
        return None
