"""A model of an iWARP stack under rping, with one fault that can be switched on.

It is written on tests/wire.py, with none of iwarp's code. Each fault has the title of the case that
is about it. Two more change every Terminate: "bare-close" leaves it out, "wrong-code" alters it.
With "no-client-server" it demands A=1, as irdma does.
With "garbled", now and then what it sends is cut short or overwritten.
"""

import contextlib
import itertools
import random
import socket
import struct
import threading
from types import SimpleNamespace

from tests import wire

DESCRIPTOR = struct.Struct(">QII")
KINDS = "read", "write", "send"
DEPTH, BASE, LARGEST_SEND, ONES = 4, 0x10000, 64, 2**64 - 1
NO_BUFFER, BAD_CRC, OPCODE, CATASTROPHE = (1, 2, 2), (2, 0, 2), (0, 2, 6), (0, 2, 7)


class HangUp(Exception):
    pass


class Fatal(Exception):
    """Its argument is the Terminate's code."""


class Dropped(Exception):
    """A check that would have failed was left out, and the segment goes nowhere."""


class Model:
    """Serves as a responder; or, given an address, connects to it again and again."""

    def __init__(self, fault=None, *, markers=False, crc=True, connect=None, stream=None):
        self.fault, self.markers, self.crc = fault, markers, crc
        self.stream = stream or Stream
        self.fired, self.random = False, random.Random(1)
        self.frames = []  # the startup frames that it was sent
        self.owners, self.stags = {}, itertools.count(0x1100, 0x100)
        self.stopped = False
        self._server = None if connect else socket.create_server(("127.0.0.1", 0))
        self.address = connect or self._server.getsockname()
        self._start(self._dial if connect else self._listen)

    def _start(self, function, *arguments):
        threading.Thread(target=function, args=arguments, daemon=True).start()

    def _listen(self):
        with contextlib.suppress(OSError), self._server:
            while True:
                self._start(self._serve, self._server.accept()[0], False)

    def _dial(self):
        with contextlib.suppress(OSError):
            while not self.stopped:
                self._serve(socket.create_connection(self.address), True)

    def _serve(self, sock, initiator):
        with sock, contextlib.suppress(HangUp, OSError):
            sock.settimeout(100)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.stream(self, sock, initiator).run()

    def stop(self):
        self.stopped = True
        if self._server:
            with contextlib.suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)


class Mpa:
    def __init__(self, model, sock, initiator):
        self.model, self.sock, self.initiator = model, sock, initiator
        self.buffer, self.edges = bytearray(), []  # the edges are where each `recv` ended
        self.sent = self.received = None  # positions in the streams, where they have markers
        self.crc = self.they_ask_crc = self.heard = False
        self.rtr = None

    def has(self, *faults, when=True):
        if when and self.model.fault in faults:
            self.model.fired = True
            return True
        return False

    def fill(self, size):
        while len(self.buffer) < size:
            if not (data := self.sock.recv(1 << 16)):
                raise HangUp
            self.buffer += data
            self.edges.append(len(self.buffer))

    def take(self, size):
        self.fill(size)
        taken, cuts = bytes(self.buffer[:size]), [edge for edge in self.edges if edge < size]
        self.edges = [edge - size for edge in self.edges if edge > size]
        del self.buffer[:size]
        return taken, cuts

    # Set-up

    def startup(self, key, other_key):
        header, cuts = self.take(20)
        flags, revision, length = struct.unpack(">BBH", header[16:])
        self.model.frames.append(header)
        if header[:16] != key and not self.has(
            "same-role" if header[:16] == other_key else "wrong-key"
        ):
            raise HangUp
        if revision > 2 and not self.has("unknown-revision"):
            raise HangUp
        if length > 512 and not self.has("private-data-too-long"):
            raise HangUp
        if (
            self.has("startup-cut", when=cuts)
            or self.has("reserved-flags-ignored", when=flags & 0xF)
            or self.has("r-bit-ignored", when=flags & wire.R)
            or self.has("revision-1", when=revision == 1)
        ):
            raise HangUp
        if self.has("private-data-longest", when=length > 256):  # it waits for more than there is
            length += 1
        if self.has("private-data-odd", when=length % 4):
            length += -length % 4
        if self.has("startup-awaited", when=len(self.buffer) < length):
            length = len(self.buffer)
        data, _ = self.take(length)
        enhanced = revision >= 2 and bool(flags & wire.S)
        if enhanced and length < 4 and not self.has("block-missing"):
            raise HangUp
        first, second = struct.unpack(">HH", data[:4].ljust(4, b"\0") if enhanced else bytes(4))
        bits = {"send": first & 0x4000, "write": second & 0x8000, "read": second & 0x4000}
        self.crc = self.model.crc or bool(flags & wire.C)
        self.they_ask_crc = bool(flags & wire.C)
        self.sent = 0 if flags & wire.M and not self.has("markers-sent") else None
        self.received = 0 if self.model.markers else None
        return SimpleNamespace(
            flags=flags,
            revision=revision,
            enhanced=enhanced,
            a=first >= 0x8000,
            kinds=[kind for kind in KINDS if bits[kind]],
            ird=first & 0x3FFF,
            ord=second & 0x3FFF,
        )

    def flags(self):
        return wire.M * self.model.markers | wire.C * self.model.crc

    def respond(self):
        request = self.startup(wire.REQUEST_KEY, wire.REPLY_KEY)
        if self.has("no-client-server", when=request.enhanced and not request.a):
            raise HangUp
        enhanced = request.enhanced and not self.has("enhanced-reply")
        enhanced |= self.has(
            "unenhanced-reply", when=request.revision == 2 and not request.enhanced
        )
        ird = 0x3FFF if request.ord == 0x3FFF and not self.has("ord-3fff") else DEPTH
        ord = min(request.ird, DEPTH)
        ord = 0x3FFF if request.ird == 0x3FFF and not self.has("ird-3fff") else ord
        ord = DEPTH if self.has("ord-within-ird", when=ord < DEPTH) else ord
        a = request.a and not self.has("peer-to-peer")
        a |= self.has("rtr-flags-ignored", when=request.kinds and not request.a)
        self.rtr = (request.kinds or KINDS)[0] if a else None
        block = bytearray(wire.block(ird, ord, self.rtr))
        block[2] |= 0x80 * self.has("client-server", when=not a)
        flags = self.flags() | wire.S * enhanced
        flags |= request.flags & 0xF if self.has("reserved-flags-zero") else 0
        self.sock.sendall(wire.reply(flags, request.revision, bytes(block) * enhanced))
        if self.has("rtr-awaited" if a else "responder-waits"):
            self.send(wire.write(0, 0))

    def initiate(self):
        block = bytearray(wire.block(DEPTH, DEPTH, " ".join(KINDS)))
        block[0] &= 0x7F if self.has("rtr-flags") else 0xFF
        flags = self.has("reserved-flags-zero") | wire.R * self.has("r-bit-zero")
        self.sock.sendall(wire.request(flags | self.flags() | wire.S, 2, bytes(block)))
        reply = self.startup(wire.REPLY_KEY, wire.REQUEST_KEY)
        if reply.flags & wire.R and not self.has("rejection"):
            raise HangUp
        if self.has("reply-ird-3fff", when=reply.ird == 0x3FFF):
            raise HangUp
        if reply.ord > DEPTH and (reply.ord != 0x3FFF or self.has("reply-ord-3fff")):
            raise Fatal((2, 0, 5) if self.has("insufficient-ird") else (2, 0, 6))
        if reply.a and not reply.kinds and not self.has("no-matching-rtr"):
            raise Fatal((2, 0, 7))
        return reply.kinds[0] if reply.a and reply.kinds else None

    # FPDUs

    def send(self, ulpdu):
        if self.has("garbled", when=self.model.random.random() < 0.2):
            at, value = (
                self.model.random.randrange(len(ulpdu)),
                self.model.random.choice([0, 7, 255]),
            )
            ulpdu = ulpdu[:at] + bytes([value]) * 8 + ulpdu[at + 8 :] if value else ulpdu[:at]
        pad = b"\xff" * 3 if self.has("pad-zero", when=(2 + len(ulpdu)) % 4) else bytes(3)
        fpdu = bytearray(wire.fpdu(ulpdu, crc=self.crc, position=self.sent, pad=pad))
        if self.sent is not None:
            place = -self.sent % 512
            if self.has("marker-interval", when=self.sent and place < len(fpdu)):
                fpdu[place + 3] ^= 4
                fpdu[-4:] = struct.pack("<I", wire.crc32c(bytes(fpdu[:-4])))
            self.sent += len(fpdu)
        if self.has("crc-sent"):
            fpdu[-4:] = fpdu[-4:][::-1]
        self.sock.sendall(fpdu)

    def receive(self):
        position = self.received
        start = 4 if position is not None and position % 512 == 0 else 0
        self.fill(start + 2)
        length = int.from_bytes(self.buffer[start : start + 2])
        size = len(wire.fpdu(bytes(length), crc=False, position=position))
        if self.model.fault == "whole-fpdu-awaited":
            self.fill(size - 4)
            if self.has("whole-fpdu-awaited", when=len(self.buffer) == size - 4):
                return self.take(size - 4)[0][2 : 2 + length]
        fpdu, cuts = self.take(size)
        if position is not None:
            self.received += size
        pad = -(2 + length) % 4
        self.mishandle_cuts(cuts, size, pad)
        places = [] if position is None else list(range(-position % 512, size, 512))
        self.check_crc(fpdu, places, pad)
        plain = self.unmarked(fpdu, places, start)
        if self.has("pad-ignored", when=any(plain[2 + length : -4])):
            raise Fatal(CATASTROPHE)
        return plain[2 : 2 + length]

    def mishandle_cuts(self, cuts, size, pad):
        if (
            self.has("cut-length", when=1 in cuts)
            or self.has("cut-header", when=any(2 < cut < 20 for cut in cuts))
            or self.has("cut-payload", when=any(20 < cut < size - 4 - pad for cut in cuts))
            or self.has("cut-before-crc", when=size - 4 in cuts)
            or self.has("cut-crc", when=any(cut > size - 4 for cut in cuts))
            or self.has("cut-trailer", when=pad and size - 4 in cuts)
            or self.has("cut-every-octet", when=len(cuts) > 4)
            or self.has("straddled", when=cuts and self.buffer)
            or self.has("pad-lengths", when=pad == 3)
        ):
            raise Fatal(BAD_CRC)
        if self.has("merged", when=len(self.buffer) > 100):  # it reads one FPDU of a segment
            self.buffer.clear()
            self.edges.clear()

    def check_crc(self, fpdu, places, pad):
        covered = fpdu[:-4]
        if self.has("marker-between", when=0 in places and self.heard):
            covered = covered[4:]
        if self.has("marker-before-crc", when=len(fpdu) - 8 in places):
            covered = covered[:-4]
        if self.has("crc-covers-pad", when=pad):
            covered = covered[:-pad] + bytes(pad)
        self.heard = True
        if wire.crc32c(covered) == int.from_bytes(fpdu[-4:], "little"):
            return
        if not self.crc and not self.has("crc-off"):
            return
        if self.has("crc-checked") or self.has("crc-one-sided", when=not self.they_ask_crc):
            return
        if self.has("nothing-after-error"):
            raise Dropped
        if self.has("crc-terminate"):
            raise HangUp
        raise Fatal(BAD_CRC)

    def unmarked(self, fpdu, places, start):
        plain = bytearray(fpdu)
        for place in reversed(places):
            reserved, pointer = struct.unpack_from(">HH", fpdu, place)
            pointer &= 0xFFFF if self.has("marker-low-bits", when=pointer & 3) else 0xFFFC
            if pointer != max(place - start, 0) or self.has("marker-reserved", when=reserved):
                raise Fatal(BAD_CRC if self.has("marker-wrong") else (2, 0, 3))
            if self.has("marker-in-header", when=0 < place < 16):
                continue
            if not self.has("markers-several", when=place > places[0]):
                del plain[place : place + 4]
        return bytes(plain)


class Stream(Mpa):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.msns_in, self.msns_out = [1] * 4, [1] * 4
        self.regions, self.message = {}, b""
        self.reading = None  # the sink of our Read
        self.ulpdu, self.held = b"", []
        self.application = self.client() if self.initiator else self.server()

    def run(self):
        try:
            if not self.initiator:
                self.respond()
            elif kind := self.initiate():
                self.send_rtr(kind)
            next(self.application)
            while True:
                self.step()
        except Fatal as fatal:
            self.terminate(*fatal.args)

    def step(self):
        self.after_write, self.ulpdu = self.ulpdu[:2] == b"\xc1\x40" and len(self.ulpdu) > 14, b""
        with contextlib.suppress(Dropped):
            self.ulpdu = self.receive()
            self.dispatch(self.ulpdu)
        if not self.buffer:
            self.release_responses()

    def send_rtr(self, kind):
        if self.has(f"sends-{kind}-rtr"):
            return
        if kind == "read":
            self.read(self.register(0, "s"), 0, 0, 0)
        elif kind == "write":
            self.emit(wire.write(1, 0))
        else:
            self.post(wire.SEND, 0, b"")

    # Sending

    def emit(self, ulpdu):
        first = ulpdu[0] | 0x04 * self.has("ddp-control-sent")
        second = ulpdu[1] | 0x10 * self.has("rdmap-control-sent")
        self.send(bytes([first, second]) + ulpdu[2:])

    def post(self, opcode, queue, payload):
        self.emit(wire.untagged(opcode, queue, self.msns_out[queue], payload))
        self.msns_out[queue] += not self.has("msn-sent")

    def read(self, sink, stag, offset, length):
        self.reading = sink
        self.post(
            wire.READ_REQUEST, 1, struct.pack(">IQIIQ", sink.stag, BASE, length, stag, offset)
        )

    def release_responses(self):
        held, self.held = self.held, []
        if self.has("reads-in-order", "atomic-order", when=len(held) > 1):
            held.reverse()
        for send in held:
            send()

    def terminate(self, code):
        if self.has("bare-close"):
            raise HangUp
        if self.has("first-error", when=self.buffer):  # the next fault overwrites this one
            code = (1, 2, 3)
        if self.has("wrong-code"):
            code = (0, 1, 0xFF) if code[:2] != (0, 1) else (0, 2, 0xFF)
        layer, etype, number = code
        if self.has("terminate-layout"):
            layer, etype = etype, layer
        ulpdu = self.ulpdu or wire.write(0, 0) * self.has("mpa-error-quotes-nothing")
        flags, quoted = 0, b""
        if ulpdu:
            size = 14 if ulpdu[0] & 0x80 else 18
            header, opcode = ulpdu[:size], ulpdu[1] & 0xF
            if self.has("quotes-tagged" if size == 14 else "quotes-untagged"):
                header = header[:6] + bytes(size - 6)
            flags, quoted = (
                0xC0,
                (len(ulpdu) - size * self.has("quotes-length")).to_bytes(2) + header,
            )
            if (
                (opcode == wire.READ_REQUEST and code[:2] == (0, 1) and not self.has("quotes-read"))
                or self.has("ddp-error-quotes-less", when=code[0] == 1)
                or self.has("quotes-atomic", when=opcode == wire.ATOMIC_REQUEST)
            ):
                flags, quoted = 0xE0, quoted + ulpdu[18:46].ljust(28, b"\0")
        control = bytes([layer << 4 | etype, number, flags, self.has("terminate-reserved")])
        self.send(
            wire.untagged(wire.TERMINATE, 2 - 2 * self.has("terminate-queue"), 1, control + quoted)
        )
        if self.has("silent-after-terminate"):
            self.send(wire.write(0, 0))
        if self.has("closes-gracefully"):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return
        if not self.has("closes-after-terminate"):
            self.sock.shutdown(socket.SHUT_WR)
        while self.sock.recv(1 << 16):
            pass

    # Receiving

    def check(self, wrong, code, *faults, drop=False):
        """With one of the faults the check is left out, and the segment is used or dropped."""
        if wrong and not self.has(*faults):
            raise Fatal(code)
        if wrong and drop:
            raise Dropped

    def fussy(self, fault, when, code=CATASTROPHE):
        if self.has(fault, when=when):
            raise Fatal(code)

    def dispatch(self, ulpdu):
        tagged, last, opcode = ulpdu[0] & 0x80, ulpdu[0] & 0x40, ulpdu[1] & 0xF
        fault, code = ("tagged-version", (1, 1, 4)) if tagged else ("untagged-version", (1, 2, 6))
        self.check(ulpdu[0] & 3 != 1, code, fault)
        self.check(ulpdu[1] >> 6 != 1, (0, 2, 5), "rdmap-version")
        self.check(opcode > wire.ATOMIC_RESPONSE, OPCODE, "reserved-opcode", drop=True)
        self.fussy("ddp-reserved-ignored", ulpdu[0] & 0x3C)
        self.fussy("rdmap-reserved-ignored", ulpdu[1] & 0x30)
        fault = "tagged-send" if tagged else "untagged-write"
        self.check(bool(tagged) != (opcode in (0, 2)), OPCODE, fault, drop=True)
        rtr, self.rtr = self.rtr, None
        self.fussy(f"takes-{rtr}-rtr", rtr)
        if tagged:
            self.tagged(opcode, *struct.unpack_from(">IQ", ulpdu, 2), ulpdu[14:], last)
            return
        stag, queue, msn, offset = struct.unpack_from(">4I", ulpdu, 2)
        if opcode == wire.TERMINATE:
            self.fussy("terminate-received", True)
            raise HangUp
        self.check(queue > 3, (1, 2, 1), "unknown-queue", drop=True)
        request = opcode in (wire.READ_REQUEST, wire.ATOMIC_REQUEST)
        fault = "read-wrong-queue" if request else "send-wrong-queue"
        self.check(queue != request, (1, 2, 1), fault, drop=True)
        fault = "read-msn" if request else "msn-ahead" if msn > self.msns_in[0] else "msn-repeated"
        self.check(msn != self.msns_in[queue], (1, 2, 3), fault, drop=fault == "msn-ahead")
        self.msns_in[queue] += bool(last)
        if request:
            (self.read_request if opcode == wire.READ_REQUEST else self.atomic)(ulpdu[18:])
        elif opcode >= wire.IMMEDIATE:
            self.immediate(opcode, ulpdu[18:])
        elif rtr != "send":
            self.receive_send(opcode, stag, offset, ulpdu[18:], last)

    def immediate(self, opcode, data):
        self.check(len(data) < 8, CATASTROPHE, "immediate-short")
        self.check(len(data) > 8, CATASTROPHE, "immediate-long")
        self.msns_in[0] -= self.has(
            "immediate" if opcode == wire.IMMEDIATE else "immediate-solicited"
        )

    def receive_send(self, opcode, stag, offset, data, last):
        self.check(offset >= LARGEST_SEND, (1, 2, 4), "mo-outside")
        self.fussy("send-too-long", len(data) > LARGEST_SEND, NO_BUFFER)  # as siw does
        self.check(len(data) > LARGEST_SEND, (1, 2, 5))
        self.fussy("send-solicited", opcode == wire.SEND_SE, OPCODE)
        self.message = data if self.has("send-segments", when=offset) else self.message + data
        if not last:
            return
        if opcode in (wire.SEND_INV, wire.SEND_SE_INV):
            self.check(stag not in self.regions, (0, 1, 9), "invalidate-unknown-stag")
            if not self.has(
                "send-invalidate" if opcode == wire.SEND_INV else "send-solicited-invalidate"
            ):
                self.regions.pop(stag, None)
                self.model.owners.pop(stag, None)
        else:
            self.fussy("invalidate-field-ignored", stag, (0, 1, 9))
        message, self.message = self.message, b""
        if len(message) != DESCRIPTOR.size:
            raise HangUp
        self.application.send(message)

    def register(self, size, rights):
        region = SimpleNamespace(stag=next(self.model.stags), data=bytearray(size), rights=rights)
        self.regions[region.stag] = self.model.owners[region.stag] = region
        return region

    def locate(self, name, right, stag, offset, length):
        """A buffer and a place in it: a spare one, where a check has been left out."""
        ddp = name in ("write", "response")
        region = self.model.owners.get(stag)
        end = BASE + len(region.data) if region else 0
        bounds = (ddp, 1, 1)
        for wrong, code, fault in (
            (not region, (ddp, 1, 0), "unknown-stag"),
            (stag not in self.regions, (1, 1, 2) if ddp else (0, 1, 3), "foreign-stag"),
            (region and right not in region.rights, (0, 1, 2), "forbidden"),
            (offset + length > ONES, (1, 1, 3) if ddp else (0, 1, 4), "wraps"),
            (offset < BASE, bounds, "before"),
            (offset >= end, bounds, "beyond"),
            (offset + length > end, bounds, "overruns"),
        ):
            self.check(wrong, code, f"{name}-{fault}")
            if wrong:
                return bytearray(length), 0
        return region.data, offset - BASE

    def tagged(self, opcode, stag, offset, data, last):
        response = opcode == wire.READ_RESPONSE
        self.check(response and not self.reading, OPCODE, "response-unasked", drop=True)
        name = "response" if response else "write"
        if data or self.has("empty-write", when=offset):
            memory, at = self.locate(name, "s" if response else "w", stag, offset, len(data))
            if self.has(f"{name}-segments", when=not last):
                return
            if self.has("write-part", when=at % 4):  # it stores whole words
                data = bytes(at % 4) + data
                at -= at % 4
            if self.has("read-after-write", when=self.after_write and self.buffer[3:4] == b"A"):
                return  # it is still busy with the first Write, and the Read overtakes this one
            memory[at : at + len(data)] = data
        if response and last:
            sink, self.reading = self.reading, None
            if sink.data:
                self.application.send(None)

    def read_request(self, body):
        self.check(len(body) != 28, CATASTROPHE, "read-too-long")
        sink, to, length, stag, offset = struct.unpack(">IQIIQ", body[:28])
        self.check(len(self.held) >= DEPTH, NO_BUFFER, "reads-beyond-ird", drop=True)
        data = b""
        if length or self.has("empty-read"):
            memory, at = self.locate("read", "r", stag, offset, length)
            at -= at % 4 * self.has("read-part", when=at % 4)
            data = bytes(memory[at : at + length])
        to &= 2**48 - 1 if self.has("read-sink", when=to >> 48) else ONES
        self.held.append(lambda: self.emit(wire.tagged(wire.READ_RESPONSE, sink, to, data)))

    def atomic(self, body):
        word, identifier, stag, offset, data, mask, compare, chosen = struct.unpack(
            ">IIIQQQQQ", body
        )
        self.fussy("atomic-reserved-ignored", word >> 4)
        self.check(word & 0xF not in (0, 2), OPCODE, "atomic-reserved-code")
        memory, at = self.locate("atomic", "a", stag, offset, 8)
        self.check(offset % 8, CATASTROPHE, "atomic-misaligned")
        old = int.from_bytes(memory[at : at + 8], "little")
        if word & 0xF != 2:
            mask = 0 if self.has("fetch-add-masked", when=mask) else mask
            new = add(old, data, mask | self.has("fetch-add", when=data) << 31)
        else:
            mask = ONES if self.has("cmp-swap-masked", when=mask != ONES) else mask
            differs = (old ^ compare) & chosen
            differs &= 0xFFFFFFFF if self.has("cmp-swap-unequal", when=differs) else ONES
            new = old if differs else old & ~mask | data & mask
            old = new if self.has("cmp-swap") else old
        memory[at : at + 8] = new.to_bytes(8, "little")
        answer = struct.pack(">IQ", 0 if self.has("atomic-response") else identifier, old)
        self.held.append(lambda: self.post(wire.ATOMIC_RESPONSE, 3, answer))

    # rping

    def name(self, region):
        self.post(wire.SEND, 0, DESCRIPTOR.pack(BASE, region.stag, len(region.data)))

    def server(self):
        spare, closed = self.register(2048, "rwa"), self.register(8, "")
        while True:
            offset, stag, length = DESCRIPTOR.unpack((yield))
            self.read(sink := self.register(min(length, 1024), "s"), stag, offset, length)
            yield
            self.name(spare)
            offset, stag, _ = DESCRIPTOR.unpack((yield))
            self.emit(wire.write(stag, offset + self.has("round-trip"), bytes(sink.data)))
            self.name(closed)

    def client(self):
        source, sink = self.register(1200, "r"), self.register(1200, "rwa")
        while True:
            self.name(source)
            yield
            if self.has("round-trip"):  # the Send was not delivered
                yield
            self.name(sink)
            yield


def add(first, second, mask):
    """A bit at a time, as RFC 7306 section 5.1.1 gives it."""
    total = carry = 0
    for bit in range(64):
        carry, digit = divmod((first >> bit & 1) + (second >> bit & 1) + carry, 2)
        total |= digit << bit
        carry &= ~mask >> bit & 1
    return total
