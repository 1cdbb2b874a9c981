"""What a peer was granted, and what memory must therefore hold. It uses none of iwarp's code.

All memory is one arena, and a `span` is a list of positions in it. Each method takes one segment,
and either does what the RFCs say or raises `Refused`.
"""

import sys
from collections import deque
from dataclasses import dataclass, field


class Refused(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise Refused(reason)


@dataclass
class Grant:
    span: list
    offset: int
    rights: set
    domain: str
    connection: int | None  # the only one that may use it
    parent: "Grant | None" = None
    live: bool = True

    def is_within(self, other):
        return self is other or (self.parent is not None and self.parent.is_within(other))


@dataclass
class Sink:
    span: list
    length: int  # the most that a receive takes, or what a Read asked for
    stag: int | None = None
    filled: bytearray = field(default_factory=bytearray)


class Model:
    def __init__(self, arena):
        self.arena = bytearray(arena)
        self.grants, self.sink_stags, self.connection = {}, set(), 0
        self.reconnect()

    def reconnect(self):
        self.connection += 1
        self.receives, self.reads = deque(), deque()
        self.finished = []  # the payloads of whole Sends and Read Responses

    def close(self, stag):
        for grant in self.grants.values():
            grant.live &= not grant.is_within(self.grants[stag])

    def _usable(self, stag):
        require(stag not in self.sink_stags, "a Read's sink")
        require(stag in self.grants, "unknown STag")
        grant = self.grants[stag]
        require(grant.live, "stale STag")
        require(grant.domain == "ours", "another domain")
        require(grant.connection in (None, self.connection), "another connection")
        return grant

    def _span(self, right, stag, offset, length):
        grant = self._usable(stag)
        require(right in grant.rights, "no right")
        is_last = offset + length == grant.offset + len(grant.span) and offset >= grant.offset
        require(offset + length < 2**64 or is_last, "wrap")
        start = offset - grant.offset
        require(start >= 0, "before the start")
        require(start + length <= len(grant.span), "past the end")
        return grant.span[start : start + length]

    def _store(self, span, payload):
        for position, octet in zip(span, payload, strict=False):
            self.arena[position] = octet

    def write(self, stag, offset, payload):
        if payload:
            self._store(self._span("write", stag, offset, len(payload)), payload)

    def read(self, stag, offset, length):
        span = self._span("read", stag, offset, length) if length else []
        return bytes(self.arena[position] for position in span)

    def fetch_add(self, stag, offset, value):
        span = self._span("atomic", stag, offset, 8)
        require(offset % 8 == 0, "misaligned")
        original = int.from_bytes(self.arena[span[0] : span[0] + 8], sys.byteorder)
        self._store(span, ((original + value) % 2**64).to_bytes(8, sys.byteorder))
        return original

    def send(self, mo, payload, last, invalidate):
        require(self.receives, "no receive")
        sink = self.receives[0]
        require(mo <= len(sink.filled), "gap")
        require(mo == len(sink.filled), "overlap")
        require(mo + len(payload) <= sink.length, "too long")
        if last and invalidate is not None:
            grant = self._usable(invalidate)
            require(grant.rights and grant.connection, "not the peer's to invalidate")
            grant.live = False
        self._fill(self.receives, payload, last)

    def read_response(self, stag, offset, payload, last):
        require(self.reads, "not asked for")
        sink = self.reads[0]
        total = len(sink.filled) + len(payload)
        require(not payload or stag == sink.stag, "not the sink")
        require(not payload or offset == len(sink.filled), "gap")
        if sink.length:  # whatever answers an empty Read is dropped: `swollen-empty-read`
            require(total <= sink.length, "too long")
            require(total == sink.length or not last, "too short")
        self._fill(self.reads, payload, last)

    def _fill(self, sinks, payload, last):
        sink = sinks[0]
        self._store(sink.span[len(sink.filled) : sink.length], payload)
        sink.filled += payload
        if last:
            self.finished.append(bytes(sinks.popleft().filled[: sink.length]))
