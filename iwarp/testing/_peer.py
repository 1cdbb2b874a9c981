"""The scripted peer. It has no thread and no timer, so all that it sends is in a call."""

import os
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsBytes, TypeAlias

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._arguments import Buffer, integer, octets, seconds
from iwarp._causes import Violation
from iwarp._errors import ProtocolError, Timeout, Unreachable
from iwarp._mapper_query import real_address
from iwarp._pcap.writer import recording
from iwarp.ddp._headers import L_FLAG, T_FLAG, UNTAGGED, is_whole
from iwarp.mpa import Negotiated, Offer, Rtr, StartupFrame
from iwarp.mpa._negotiation import check_reply, make_reply, make_request, read_reply
from iwarp.mpa._startup import MAX_PD_LENGTH, REPLY_KEY, REQUEST_KEY
from iwarp.testing import _fpdus
from iwarp.testing._fpdus import Crc
from iwarp.testing._segment import Segment
from iwarp.testing._stream import Stream

Packet: TypeAlias = Segment | Buffer | SupportsBytes
Path: TypeAlias = str | os.PathLike[str]

RTRS = {
    Rtr.SEND: Segment("send"),
    Rtr.WRITE: Segment("write", stag=1),
    Rtr.READ: Segment.read_request(1, 0, 0),
}

_STARTUP_HEADER, _FLAGS, _M, _C = 20, 16, 0x80, 0x40
_PAUSE = 0.02


def locate(named: Address, timeout: float, pcap: Path | None) -> Address:
    """Where its host's port mapper says that a listener is. That may be as it was named."""
    real, datagrams = real_address(named, timeout)
    if datagrams and (file := recording(pcap)):
        file.add_datagrams(datagrams)
    return real


class Peer:
    """One end of a TCP connection that speaks iWARP only as far as it is told to.

    It answers nothing by itself, not even a Read. `timeout` bounds each wait, and `pcap` is a file
    in which to record the traffic. `request` and `reply` are the startup frames as they crossed
    the wire, or None until then; CRCs and markers follow from their flags. `sock` is the socket,
    for anything else. It is not thread-safe.
    """

    def __init__(
        self, sock: socket.socket, *, initiator: bool, timeout: float = 10, pcap: Path | None = None
    ) -> None:
        """Takes over a connected socket."""
        try:
            self.timeout = seconds("timeout", timeout)
            if file := recording(pcap):
                sock = file.tap(sock, sockets.peer_of(sock), initiator=initiator)
        except BaseException:
            sock.close()
            raise
        self.sock = sock
        self.request: bytes | None = None
        self.reply: bytes | None = None
        self._initiator = initiator
        self._stream = Stream(sock)
        self._msns: dict[int, int] = {}
        self._framed = self._sent = self._received = 0  # octets since the startup frames
        self._rtr_unanswered = False

    @classmethod
    def connect(
        cls,
        host: str,
        port: int,
        *,
        timeout: float = 10,
        pcap: Path | None = None,
        port_mapper: bool = True,
    ) -> Self:
        """An initiator that has opened TCP, and sent nothing.

        If the port refuses, it asks the host's port mapper for another, unless told not to.
        """
        address = sockets.checked_address(host, port, lowest_port=1)
        recording(pcap, begin=False)  # refuses a wrong file before the peer is disturbed
        patience = min(seconds("timeout", timeout), 1e6)
        try:
            try:
                sock = socket.create_connection(address, patience)
            except ConnectionRefusedError:
                real = locate(address, patience, pcap) if port_mapper else address
                if real == address:
                    raise
                sock = socket.create_connection(real, patience)
        except OSError as error:
            why = sockets.reason(error)
            stage: Any = "resolve" if isinstance(error, socket.gaierror) else "connect"
            raise Unreachable(f"cannot connect to {show(address)}: {why}", stage=stage) from None
        return cls(sock, initiator=True, timeout=timeout, pcap=pcap)

    @classmethod
    def accept(
        cls, server: socket.socket, *, timeout: float = 10, pcap: Path | None = None
    ) -> Self:
        """A responder for the next client of a listening socket, with nothing read yet."""
        if not isinstance(server, socket.socket):
            kind = type(server).__name__
            raise TypeError(f"server must be a socket, as from socket.create_server, not {kind}")
        recording(pcap, begin=False)  # refuses a wrong file before a client is taken
        before = server.gettimeout()
        server.settimeout(min(seconds("timeout", timeout), 1e6))
        try:
            sock, _ = server.accept()
        except (TimeoutError, BlockingIOError):
            raise Timeout(f"nobody connected within {timeout:g} s") from None
        finally:
            server.settimeout(before)
        return cls(sock, initiator=False, timeout=timeout, pcap=pcap)

    # Set-up

    def handshake(
        self,
        *,
        revision: int | None = None,
        crc: bool = True,
        markers: bool = False,
        rtr: str | Iterable[str] | None = frozenset(Rtr),
        ird: int = 16,
        ord: int = 16,
        private_data: Buffer = b"",
    ) -> Negotiated:
        """A valid set-up, with the options of `iwarp.connect`. It never opens a second connection.

        An RTR and its Read Response are part of it, so `recv` shows neither.
        """
        if self.request is not None:
            raise ValueError("this Peer's handshake has begun already")
        depths: dict[str, Any] = {"ird": ird, "ord": ord, "private_data": private_data}
        offer = Offer(revision=revision, crc=crc, markers=markers, rtr=rtr, **depths)
        return self._initiate(offer) if self._initiator else self._respond(offer)

    def _initiate(self, offer: Offer) -> Negotiated:
        self.send_startup(request := make_request(offer))
        negotiated = read_reply(request, reply := self.recv_startup(), offer)
        try:
            check_reply(reply, offer)
        except Violation as violation:
            raise ProtocolError(str(violation)) from None
        if negotiated.rtr:
            self.send(RTRS[negotiated.rtr])
        # Its answer is not waited for, since siw may leave it unread until more comes.
        self._rtr_unanswered = negotiated.rtr is Rtr.READ
        return negotiated

    def _respond(self, offer: Offer) -> Negotiated:
        request = self.recv_startup()
        if offer.revision == 1:
            request = replace(request, revision=1, enhanced=None)
        reply, negotiated = make_reply(request, offer)
        self.send_startup(reply)
        if negotiated.rtr:
            first = self.recv()
            if rtr_kind(first) is not negotiated.rtr:
                raise ProtocolError(f"a {negotiated.rtr.title()} RTR is due, and {first!r} came")
            if negotiated.rtr is Rtr.READ:
                self.send(first.response())
        return negotiated

    def send_startup(
        self,
        frame: StartupFrame | Buffer | SupportsBytes,
        *,
        cuts: Iterable[int] = (),
        pause: float = _PAUSE,
    ) -> None:
        """Sends this side's Request or Reply as it is: a `StartupFrame`, octets or a packet."""
        data = frame.pack() if isinstance(frame, StartupFrame) else _octets(frame)
        self._stream.write(data, cuts, seconds("pause", pause), self.timeout)
        setattr(self, "request" if self._initiator else "reply", data)
        self._framed = self._sent = 0

    def recv_startup(self, timeout: float | None = None) -> StartupFrame:
        """The other side's Request or Reply. A rejection is returned like any other."""
        key = REPLY_KEY if self._initiator else REQUEST_KEY

        def wanted(head: bytearray) -> int:
            if not key.startswith(head[: len(key)]):
                return len(head)
            length = int.from_bytes(head[18:20]) if len(head) >= _STARTUP_HEADER else 0
            return _STARTUP_HEADER + (length if length <= MAX_PD_LENGTH else 0)

        what = "MPA Reply" if self._initiator else "MPA Request"
        data = self._stream.take(what, wanted, self._deadline(timeout))
        setattr(self, "reply" if self._initiator else "request", data)
        parsed = StartupFrame.parse(data, reply=self._initiator)
        assert parsed
        return parsed[0]

    def _flag(self, flag: int, *, ours: bool) -> bool:
        frame = self.request if ours == self._initiator else self.reply
        return bool(frame and len(frame) > _FLAGS and frame[_FLAGS] & flag)

    @property
    def _crc(self) -> bool:
        return self._flag(_C, ours=True) or self._flag(_C, ours=False)

    # Sending

    @property
    def position(self) -> int:
        """Where in the outgoing stream the next FPDU begins. Markers go at multiples of 512."""
        return max(self._framed, self._sent)

    def frame(
        self,
        packet: Packet,
        *,
        msn: int | None = None,
        crc: Crc | None = None,
        markers: bool | Sequence[int] | None = None,
        pad: int = 0,
    ) -> bytes:
        """The next FPDU, for `send_raw`, from a `Segment`, a ULPDU or a scapy packet.

        A scapy packet begins at its `FPDU` or DDP layer.

        An MSN that neither `msn` nor the packet sets follows the last one on its queue. `crc` is
        "good", "bad" or the field's value. `markers` turns them on or off, or gives the 32-bit
        values of those in this FPDU. `pad` is the value of each pad octet.
        """
        if crc is None:
            crc = "good" if self._crc else 0
        elif isinstance(crc, bool) or (isinstance(crc, str) and crc not in ("good", "bad")):
            raise ValueError(f"crc must be 'good', 'bad' or the field's value, not {crc!r}")
        elif not isinstance(crc, str):
            crc = integer("crc", crc, 0, 0xFFFFFFFF)
        if markers is None:
            markers = self._flag(_M, ours=False)
        values = () if isinstance(markers, bool) else markers
        if not isinstance(values, Iterable):
            raise TypeError(f"markers must be True, False or a list of values, not {markers!r}")
        values = [integer("a marker", value, 0, 0xFFFFFFFF) for value in values]
        position = None if markers is False else self.position
        layer = _layer(packet, "FPDU")
        ulpdu = self._numbered(packet if layer is None else layer.payload, msn)
        build = _fpdus.build if layer is None else partial(_build_scapy, layer)
        wire = build(ulpdu, position, crc, integer("pad", pad, 0, 255), values)
        if _is_untagged(ulpdu):
            control, _, _, queue, number, _ = UNTAGGED.unpack_from(ulpdu)
            self._msns[queue] = number + bool(control & L_FLAG) & 0xFFFFFFFF
        self._framed = self.position + len(wire)
        return wire

    def _numbered(self, packet: Any, msn: int | None) -> bytes:
        if isinstance(packet, Segment):
            ulpdu, is_open = packet.pack(), packet.msn is None
        else:
            header = _layer(packet, "DDPUntagged")
            ulpdu, is_open = _octets(packet), header is not None and "msn" not in header.fields
        if not _is_untagged(ulpdu):
            if msn is not None:
                raise ValueError("only a whole untagged segment has an MSN")
            return ulpdu
        *before, queue, own, offset = UNTAGGED.unpack_from(ulpdu)
        if msn is None:
            msn = self._msns.get(queue, 1) if is_open else own
        header = UNTAGGED.pack(*before, queue, integer("msn", msn, 0, 0xFFFFFFFF), offset)
        return header + ulpdu[UNTAGGED.size :]

    def send(
        self,
        *packets: Packet,
        msn: int | None = None,
        crc: Crc | None = None,
        markers: bool | Sequence[int] | None = None,
        pad: int = 0,
        cuts: Iterable[int] = (),
        pause: float = _PAUSE,
    ) -> None:
        """`frame` for each packet, and one `send_raw` for them all."""
        before = dict(self._msns), self._framed
        try:
            fpdus = [self.frame(p, msn=msn, crc=crc, markers=markers, pad=pad) for p in packets]
            self.send_raw(b"".join(fpdus), cuts=cuts, pause=pause)
        except (TypeError, ValueError):  # nothing was sent, so nothing is to be counted
            self._msns, self._framed = before
            raise

    def send_raw(self, data: Buffer, *, cuts: Iterable[int] = (), pause: float = _PAUSE) -> None:
        """Sends octets as they are.

        A new TCP segment begins at each offset in `cuts`, `pause` seconds after the last. A
        negative offset counts from the end.
        """
        whole = bytes(octets(data))
        self._stream.write(whole, cuts, seconds("pause", pause), self.timeout)
        self._sent += len(whole)

    # Receiving

    def recv(self, timeout: float | None = None, *, skip_empty_writes: bool = False) -> Segment:
        """The next FPDU's segment. A Terminate is returned like any other.

        Raises `Timeout`, which loses nothing; `Closed` after a FIN; `ConnectionLost` after a reset
        or a part of an FPDU; and `ProtocolError` for a wrong CRC or marker, or a cut header.
        `skip_empty_writes` passes over the wake-up Writes of an iwarp initiator.
        """
        deadline = self._deadline(timeout)
        while True:
            segment = self._next_segment(deadline)
            if self._rtr_unanswered and segment.op == "read_response":
                self._rtr_unanswered = False
                if not segment.payload:
                    continue
            if not (skip_empty_writes and rtr_kind(segment) is Rtr.WRITE):
                return segment
            if time.monotonic() > deadline:  # or an endless flow of them would hold us
                raise Timeout("only empty Writes came")

    def _next_segment(self, deadline: float) -> Segment:
        position = self._received if self._flag(_M, ours=True) else None
        wire = self._stream.take("FPDU", lambda head: _fpdus.wanted(head, position), deadline)
        self._received += len(wire)
        try:
            segment = Segment.unpack(_fpdus.opened(wire, position, crc=self._crc))
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        return replace(segment, fpdu=wire)

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self.timeout if timeout is None else seconds("timeout", timeout))

    # The end

    def reset(self) -> None:
        """Ends the connection with a TCP reset."""
        self._stream.close(reset=True)

    def close(self) -> None:
        """Ends the connection with a FIN. Closing twice is harmless."""
        self._stream.close(reset=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rtr_kind(segment: Segment) -> Rtr | None:
    """The kind of RTR that a segment could be (RFC 6581 section 9)."""
    for kind, rtr in RTRS.items():
        if (segment.op, len(segment.payload), segment.last) == (rtr.op, len(rtr.payload), True):
            return None if kind is Rtr.READ and segment.source[2] else kind
    return None


def _is_untagged(ulpdu: bytes) -> bool:
    return is_whole(ulpdu) and not ulpdu[0] & T_FLAG


def _octets(packet: Any) -> bytes:
    return bytes(packet if hasattr(packet, "__bytes__") else octets(packet))


def _layer(packet: Any, name: str) -> Any:
    """A scapy packet is known by its methods, since importing scapy would bring in its licence."""
    return packet.getlayer(name) if hasattr(packet, "getlayer") else None


def _build_scapy(
    fpdu: Any, ulpdu: bytes, position: int | None, crc: Crc, pad: int, markers: Sequence[int]
) -> bytes:
    """The fields that the FPDU layer has set are kept, and the connection gives the rest."""
    padding = bytes([pad]) * (-(2 + len(ulpdu)) % 4)
    ours = {"phase": position, "pointers": list(markers) or None, "pad": padding}
    given = {name: value for name, value in fpdu.fields.items() if value is not None}
    shell = type(fpdu)(**ours | given)
    if shell.crc is None and crc != "good":
        shell.crc = int.from_bytes(bytes(shell / ulpdu)[-4:], "little") ^ 1 if crc == "bad" else crc
    return bytes(shell / ulpdu)
