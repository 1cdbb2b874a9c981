"""The fuzzers' model of a peer: it checks all that it is sent, and says what the input chooses."""

import struct
from collections import deque

from tests import wire
from tests.fuzz.choices import stretched

RTRS = None, "send", "write", "read", "send write read", ""
DEPTHS = 16, 0, 1, 2, 0x3FFF


def startup_frame(choices, key):
    crc, markers, old, plain, rejects, edited, *_ = choices.flags()
    flags = wire.C * crc | wire.M * markers | wire.R * rejects | wire.S * (not (old or plain))
    block = wire.block(choices.pick(DEPTHS), choices.pick(DEPTHS), choices.pick(RTRS))
    frame = wire.startup(key, flags, 2 - old, block * bool(flags & wire.S))
    return edit(choices, frame) if edited else frame


def edit(choices, octets):
    edited = bytearray(octets)
    if edited:
        edited[choices.number() % len(edited)] ^= choices.number()
    return bytes(edited)


def ulpdus(choices, build, payload):
    """One message, in up to four segments, of which one may be spoilt."""
    shape, start, found = choices.number(), 0, []
    for _ in range(shape & 3):
        stop = min(len(payload), start + choices.number())
        found.append(build(start, payload[start:stop], False))
        start = stop
    found.append(build(start, payload[start:], shape & 0x1C != 0x1C))
    spoilt = (shape >> 2 & 3) % len(found)
    if shape & 0xE0 == 0xE0:
        found[spoilt] = edit(choices, found[spoilt])
    elif shape & 0xF0 == 0xD0:
        found[spoilt] = found[spoilt][: choices.number() % 24]
    return found


class Talker:
    """Makes messages that are mostly in order. `targets` are STags, with offsets and lengths."""

    def __init__(self, targets):
        self.targets = targets
        self.asked = deque()  # the other side's Read and Atomic Requests
        self._msns = [0] * 4

    def message(self, choices):
        return choices.pick(self.KINDS)(self, choices)

    def _payload(self, choices):
        size = choices.number()
        return stretched(choices.take(2), size if size < 224 else (size - 224) * 101)

    def _target(self, choices):
        stag, offset, length = choices.pick(self.targets)
        base = choices.pick([offset, offset + length, 0])
        return stag, (base + int.from_bytes(choices.take(1), signed=True)) % 2**64

    def _tagged(self, choices, opcode, stag, offset, payload):
        def build(at, piece, last):
            return wire.tagged(opcode, stag, (offset + at) % 2**64, piece, last=last)

        return ulpdus(choices, build, payload)

    def _untagged(self, choices, opcode, queue, payload, stag=0):
        self._msns[queue] += 1

        def build(at, piece, last):
            msn = self._msns[queue]
            return wire.untagged(opcode, queue, msn, piece, mo=at, stag=stag, last=last)

        return ulpdus(choices, build, payload)

    def _send(self, choices):
        return self._untagged(choices, wire.SEND, 0, self._payload(choices))

    def _other_send(self, choices):
        opcode, stag = choices.pick([4, 5, 6, 8, 9]), choices.pick(self.targets)[0]
        return self._untagged(choices, opcode, 0, self._payload(choices), stag)

    def _write(self, choices):
        return self._tagged(choices, wire.WRITE, *self._target(choices), self._payload(choices))

    def _read(self, choices):
        target, sink = self._target(choices), (7, choices.pick([0, 2**64 - 100]))
        length = choices.number(choices.pick([1, 2, 4]))
        return self._untagged(choices, 1, 1, wire.read_request(0, *target, length, sink)[18:])

    def _atomic(self, choices):
        target, code = self._target(choices), choices.pick([0, 2, 1])
        operands = [choices.number() * 0x0101010101010101 for _ in range(4)]
        return self._untagged(choices, 10, 1, wire.atomic_request(0, code, *target, *operands)[18:])

    def _answer(self, choices):
        request = self.asked.popleft() if self.asked else None
        error = choices.pick([0, 0, 0, 1, -1])
        if request and request.opcode == wire.ATOMIC_REQUEST:
            identifier = (int.from_bytes(request.payload[4:8]) + error) % 2**32
            return self._untagged(choices, 11, 3, struct.pack(">IQ", identifier, 42))
        stag, offset, length = request.read[:3] if request else (self.targets[0][0], 0, 0)
        payload = stretched(b"answer", max(0, length + error))
        return self._tagged(choices, wire.READ_RESPONSE, stag, offset, payload)

    def _terminate(self, choices):
        return self._untagged(choices, wire.TERMINATE, 2, choices.take(choices.number() % 56))

    def long_send(self, choices):
        """It is more than an engine reads of one whose listener's budget is spent."""
        self._msns[0] += 1
        piece, starts = stretched(b"long", 9000), range(0, 36_000, 9000)
        return [wire.send(self._msns[0], piece, mo=at, last=at == starts[-1]) for at in starts]

    def write_on(self, choices):
        """One segment of a Write to the first target, so that anything may come before the next."""
        stag, offset, _ = self.targets[0]
        return [wire.write(stag, offset + 24, b"goes on", last=bool(choices.number() & 1))]

    def _anything(self, choices):
        return [choices.take(choices.number() % 80)]

    KINDS = _send, _other_send, _write, _read, _atomic, _answer, _terminate, _anything


class Listener:
    """Holds one direction of a stream to tests/wire.py, and to the order of DDP."""

    def __init__(self, theirs):
        self._theirs = theirs  # the startup frame that went the other way
        self._start = self._at = 0
        self._next = dict.fromkeys(range(4), (1, 0))  # each queue's MSN and MO
        self._terminated = False

    def segments(self, stream):
        """Those that are new since the last call."""
        if not self._start:
            assert any(key.startswith(stream[:16]) for key in (wire.REQUEST_KEY, wire.REPLY_KEY))
            if len(stream) < 20 or len(stream) < (size := 20 + int.from_bytes(stream[18:20])):
                return
            self._start = self._at = size
        crc, markers = (stream[16] | self._theirs[16]) & wire.C, self._theirs[16] & wire.M
        while True:
            position = self._at - self._start if markers else None
            if not (taken := wire.take_fpdu(stream[self._at :], crc=crc, position=position)):
                return
            self._at += taken[1]
            yield self._checked(wire.Segment(taken[0]))

    def _checked(self, segment):
        assert not self._terminated, "an FPDU follows the Terminate"
        self._terminated = segment.opcode == wire.TERMINATE
        assert segment.tagged == (segment.opcode in (wire.WRITE, wire.READ_RESPONSE))
        if not segment.tagged:
            msn, mo = self._next[segment.queue]
            assert (segment.msn, segment.offset) == (msn, mo)
            following = (msn + 1, 0) if segment.last else (msn, mo + len(segment.payload))
            self._next[segment.queue] = following
        return segment
