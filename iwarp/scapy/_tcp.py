"""MPA in TCP: in a segment that stands alone, and across segments by a session."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.packet import Packet
from scapy.sessions import DefaultSession
from scapy.supersocket import IterSocket
from scapy.utils import RawPcapReader

from iwarp.capture._mpa import boundaries as _boundaries
from iwarp.capture._mpa import startup as _startup
from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._net.esp import Decryptor
from iwarp.capture._net.links import ETHERNET, RAW_IP
from iwarp.capture._net.packets import Unwrapper
from iwarp.capture._observer import Sighting
from iwarp.capture._records import PEER, Sender, Stamp
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.header import MASK
from iwarp.capture._tcp.reassembler import Reassembler
from iwarp.mpa import StartupFrame
from iwarp.mpa._startup import REQUEST_KEY
from iwarp.scapy._mpa import FPDU, FPDUs, MPAReply, MPARequest, split

_guess_by_port = TCP.guess_payload_class


def _guess_payload_class(self: TCP, payload: bytes) -> Any:
    """iWARP has no port of its own, and scapy's bindings can test nothing but fields."""
    if _startup.is_whole_frame(payload):
        return MPARequest if payload.startswith(REQUEST_KEY) else MPAReply
    if boundary := _boundaries.standing_alone(payload):
        first = _boundaries.measure(payload, 0, boundary.phase)
        return FPDUs if first and first[0] < len(payload) else FPDU
    return _guess_by_port(self, payload)


TCP.guess_payload_class = _guess_payload_class  # type: ignore[assignment, method-assign]


class _Collector:
    """An observer that makes a packet of each startup frame and FPDU."""

    def __init__(self, found: deque[Packet], exchange: Exchange) -> None:
        self._found, self._exchange = found, exchange
        self._ends = dict.fromkeys(PEER, 0)  # the offset at which each side's last packet ended

    def _add(self, sender: Sender, layer: Packet, offset: int, size: int, stamp: Stamp) -> None:
        (source, sport), (sink, dport) = map(self._exchange.address, (sender, PEER[sender]))
        network = IPv6 if ":" in source else IP
        seq, ack = 1 + offset & MASK, 1 + self._ends[PEER[sender]] & MASK
        tcp = TCP(sport=sport, dport=dport, seq=seq, ack=ack, flags="PA", window=0xFFFF)
        packet = network(src=source, dst=sink) / tcp
        packet.add_payload(layer)
        packet.time = stamp.time
        self._ends[sender] = offset + size
        self._found.append(packet)

    def startup(self, sender: Sender, frame: StartupFrame, wire: bytes, stamp: Stamp) -> None:
        layer = (MPAReply if frame.reply else MPARequest)(wire)
        self._add(sender, layer, self._exchange.stream(sender).window.offset, len(wire), stamp)

    def fpdus(self, sender: Sender, seen: Sighting) -> None:
        window = self._exchange.stream(sender).window
        offset = window.offset + seen.start
        if seen.present is not None:  # it is cut, and `data` is the end of the window
            offset += len(window.data) - len(seen.data)
        for fpdu in split(bytes(seen.data[seen.start : seen.run.stop]), seen.phase):
            self._add(sender, fpdu, offset, len(fpdu), seen.last)
            offset = self._ends[sender]

    def report(self, sender: Sender, stamp: Stamp, rule: Rule, text: str) -> None:
        pass

    def lost(self, sender: Sender, octets: int | None) -> None:
        pass

    def ended(self, sender: Sender, stamp: Stamp, *, reset: bool) -> None:
        pass

    def finish(self) -> None:
        pass


class MPASession(DefaultSession):
    """Makes `sniff` yield one IP / TCP packet for each startup frame and FPDU, and nothing else.

    The addresses, ports and time are real. Sequence numbers count each direction's octets from 1,
    so `wrpcap` saves a file that can be followed. The other TCP and IP fields are made up.
    """

    def __init__(self, supersession: Any = None) -> None:
        super().__init__(supersession)
        self._found: deque[Packet] = deque()
        self._unwrapper = Unwrapper(Decryptor(()))
        self._reassembler = Reassembler(partial(_Collector, self._found), prompt=True)
        self._count = 0
        self._sources: set[object] = set()  # `sniff` reads several files in turn

    def recv(self, sock: Any) -> Iterator[Packet]:
        """Reads one packet for `sniff`, and yields the startup frames and FPDUs that it ends."""
        self._reassembler.impatient = not isinstance(sock, RawPcapReader | IterSocket)
        self._sources.add(sock)
        try:
            packet = sock.recv()
        except EOFError:
            self._sources.remove(sock)
            if not self._sources:
                yield from self.flush()
            raise
        if packet is not None and (packet := self.process(packet)) is not None:
            self._take(packet)
        yield from self._drain()

    def flush(self) -> Iterator[Packet]:
        """Yields the FPDUs that wait behind a gap. The end of a file does this itself."""
        for _ in self._reassembler.finish():
            yield from self._drain()

    def _drain(self) -> Iterator[Packet]:
        while self._found:
            yield self._found.popleft()

    def _take(self, packet: Packet) -> None:
        self._count += 1
        if network := next((each for each in packet.iterpayloads() if _is_link(each)), None):
            # What was captured, if it was: building it again would fill in a cut FPDU.
            data = network.original if network.raw_packet_cache else bytes(network)
            cut = max(0, (packet.wirelen or 0) - len(packet.original or b""))
            link_type = ETHERNET if isinstance(network, Ether) else RAW_IP
            if segment := self._unwrapper.segment(link_type, data, len(data) + cut):
                self._reassembler.add(segment, self._count, float(packet.time))


def _is_link(layer: Packet) -> bool:
    return isinstance(layer, Ether | IP | IPv6)
