"""One side's Reads and atomics, paired with their responses and counted against IRD.

A request goes out only after the response that made room for it has come in. So wherever the
capture was taken, it never shows more outstanding than the requester had.
"""

import struct
from collections import deque

from iwarp.capture._rdmap.assembly import TITLES, Assembly
from iwarp.capture._records import PEER, Message, Totals, elapsed
from iwarp.capture._rules import Fault, Rule
from iwarp.rdmap._tolerances import FREE_EMPTY_READS, inbound_read_limit

MAX_OUTSTANDING = 1 << 14  # more than any IRD
_MAX_SEARCH = 256


class Requests:
    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self.outstanding: deque[Message] = deque()
        self._empty = 0  # how many of those are empty Reads
        self.ird: int | None = None
        self.all_asked = False  # the capture has every request
        self.all_answered = False  # and every response to those that are outstanding
        self._exceeded = self._swaps = False

    def add(self, request: Message) -> Fault | None:
        if len(self.outstanding) >= (MAX_OUTSTANDING if self.all_answered else _MAX_SEARCH):
            self._pop()
        self.outstanding.append(request)
        self._empty += not request.length
        totals = self._totals
        count = len(self.outstanding) if self.all_answered else 1
        if count > totals.most_reads_outstanding:
            totals.most_reads_outstanding = count
        if self.ird is None or not self.all_answered or (count <= self.ird and not self._exceeded):
            return None
        was, self._exceeded = self._exceeded, count - min(self._empty, FREE_EMPTY_READS) > self.ird
        if was or not self._exceeded:
            return None
        text = f"the peer has {count} Reads and atomics outstanding,"
        text += f" and the {PEER[request.sender]}'s IRD is {self.ird}"
        if count <= inbound_read_limit(self.ird):
            text += "; Linux siw rounds its ORD up to a power of two"
        return Rule.IRD_EXCEEDED, text

    def answer(self, assembly: Assembly) -> Fault | None:
        response, assembly.request = assembly.message, None
        if self.all_asked and self.all_answered and not response.damaged:
            if not self.outstanding:
                return _rule(response), f"nobody asked for the peer's {TITLES[response.op]}"
            request = self.outstanding[0]
            wanted = request.sink_stag, request.sink_offset, request.length
            usual = wanted == (response.stag, response.offset, response.length) and response.stag
            fault = None if usual else self._judge(request, response)
            self._pair(assembly)
            return fault
        for index, request in zip(range(_MAX_SEARCH), self.outstanding, strict=False):
            if _fits(request, response, partly=response.cut or assembly.headless):
                for _ in range(index):  # their responses were in a gap
                    self._pop()
                self.all_answered |= len(self.outstanding) == 1
                self._pair(assembly)
                break
        else:
            if response.damaged:
                self.all_answered = False
        return None

    def _pop(self) -> Message:
        request = self.outstanding.popleft()
        self._empty -= not request.length
        return request

    def _pair(self, assembly: Assembly) -> None:
        request, response, totals = self._pop(), assembly.message, self._totals
        assembly.request = request
        response.request_packet, response.request_msn = request.packet, request.msn
        if response.offset == request.sink_offset:
            assembly.headless = False
        if not self.all_answered:  # it may be the answer to a later Read of the same buffer
            return
        response.latency = latency = elapsed(request.time, assembly.ended)
        if request.op == "read_request" and not request.rtr:
            totals.reads_timed += 1
            mean, least = totals.mean_read_latency or 0.0, totals.min_read_latency
            totals.mean_read_latency = mean + (latency - mean) / totals.reads_timed
            if least is None or latency < least:
                totals.min_read_latency = latency
            if least is None or latency > (totals.max_read_latency or 0.0):
                totals.max_read_latency = latency

    def _judge(self, request: Message, response: Message) -> Fault | None:
        if request.cut or request.damaged or _fits(request, response, partly=response.cut):
            return None
        asked = f"the {TITLES[request.op]} in packet {request.packet}"
        if request.op.partition("_")[0] != response.op.partition("_")[0]:
            return _rule(response), f"the peer's {TITLES[response.op]} comes in answer to {asked}"
        if response.op == "atomic_response":
            text = f"the peer answers request {response.identifier}, but {asked} is next"
            return _rule(response), f"{text}, with the identifier {request.identifier}"
        if request.sink_stag is None:
            return None
        if _fits_swapped(request, response):
            told, self._swaps = self._swaps, True
            text = f"{asked} is little-endian, and the peer has read it so"
            return None if told else (Rule.SWAPPED_READ, text)
        given = _extent(response.length, response.stag, response.offset)
        wanted = _extent(request.length, request.sink_stag, request.sink_offset)
        return _rule(response), f"the peer's Read Response is {given}, but {asked} wants {wanted}"


def _rule(response: Message) -> Rule:
    return Rule.WRONG_RESPONSE if response.op == "read_response" else Rule.WRONG_ATOMIC_RESPONSE


def _extent(length: int, stag: int | None, offset: int | None) -> str:
    return f"{length} octets for STag {stag:#010x} at {offset:#x}"


def _fits(request: Message, response: Message, *, partly: bool) -> bool:
    if response.op == "atomic_response":
        return request.op == "atomic_request" and response.identifier in (request.identifier, None)
    if request.sink_offset is None or response.offset is None:
        return False
    if not (request.length or response.length):
        return True  # an empty segment's STag and TO are not checked (RFC 5041 section 5.2)
    start = response.offset - request.sink_offset
    within = 0 <= start <= request.length - response.length
    exact = within and response.length == request.length
    return response.stag == request.sink_stag and (within if partly else exact)


def _fits_swapped(request: Message, response: Message) -> bool:
    sink = struct.pack(">IQI", request.sink_stag, request.sink_offset, request.length)
    stag, offset, length = struct.unpack("<IQI", sink)
    sized = response.length <= length if response.cut else response.length == length
    return (stag, offset) == (response.stag, response.offset) and sized
