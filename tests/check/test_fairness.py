"""No case blames a model for what the RFCs allow, and none takes a crash for a refusal."""

import socket
import struct

import pytest

from iwarp.check import _runner as runner
from iwarp.check._verdicts import Gone
from tests import wire
from tests.check.rig import ROLES, modelled, results, verdicts
from tests.check.stack import BAD_CRC, NO_BUFFER, Fatal, HangUp, Stream

TOO_LONG = 1, 2, 5


class Unusual(Stream):
    """Wherever the RFCs leave a choice, it makes another than iwarp does."""

    written = None

    def drain(self):
        while self.sock.recv(1 << 16):
            pass
        raise HangUp

    def startup(self, key, other_key):
        self.fill(20)
        length = int.from_bytes(self.buffer[18:20])
        if length > 256:  # RFC 5044 section 7.1.2, rule 9
            raise HangUp
        if self.buffer[16] & wire.S and length < 4:  # rule 2: TCP stays open
            self.sock.sendall(wire.reply(wire.R, 2, b""))
            self.drain()
        return super().startup(key, other_key)

    def emit(self, ulpdu):
        """In two segments (RFC 5041 section 5.2), tagged ones out of order (section 5.3)."""
        size = 14 if ulpdu[0] & 0x80 else 18
        if len(ulpdu) < size + 2:
            return super().emit(ulpdu)
        start = 6 if size == 14 else 14
        offset = (int.from_bytes(ulpdu[start:size]) + 1).to_bytes(size - start)
        pieces = [ulpdu[: size + 1], ulpdu[:start] + offset + ulpdu[size + 1 :]]
        first, last = reversed(pieces) if size == 14 else pieces
        if self.heard:  # anybody may send this, though not before an RTR (RFC 5040 section 5.1)
            super().emit(wire.write(0, 0))
        super().emit(bytes([first[0] & ~0x40]) + first[1:])
        return super().emit(last)

    def dispatch(self, ulpdu):
        """DDP makes its checks before RDMAP sees the opcode, and knows nothing of RFC 7306."""
        if not ulpdu[0] & 0x80:
            queue, _, offset = struct.unpack_from(">3I", ulpdu, 6)
            if queue < 2 and offset + len(ulpdu) - 18 > (16, 28)[queue]:
                raise Fatal(TOO_LONG)
            if ulpdu[1] & 0xF in (wire.IMMEDIATE, wire.IMMEDIATE + 1):
                raise Fatal((0, 2, 0xFF))  # RFC 7306 section 1.1
            if ulpdu[1] & 0xF == wire.TERMINATE:  # RFC 5040 section 6.2.1: it need not close
                self.drain()
        super().dispatch(ulpdu)

    def tagged(self, opcode, stag, offset, data, last):
        """Of two overlapping Writes, it places the first last (RFC 5040 section 5.5, rule 3)."""
        if self.after_write and (stag, offset) == self.written:
            return
        self.written = stag, offset
        super().tagged(opcode, stag, offset, data, last)

    def terminate(self, code):
        if code == BAD_CRC:  # RFC 5044 section 8
            self.drain()
        foreign = {(1, 1, 0): (1, 1, 2), (0, 1, 0): (0, 1, 3), (0, 1, 2): (0, 1, 0)}
        super().terminate(foreign.get(code, code))


@pytest.mark.parametrize("role", ROLES)
def test_an_unusual_peer_fails_nothing(role):
    with modelled(role, stream=Unusual, timeout=2) as (_, target):
        found = results(target, runner.choose(role, skip=["cut-*", "*marker*"]))
    assert verdicts(found, "fail") == {}
    skips = {title for title in verdicts(found, "skip") if found[title].case.spec != 7306}
    assert skips - {"private-data-longest"} == {
        *("crc-off", "crc-terminate", "mpa-error-quotes-nothing")
    }


class Resets(Stream):
    def send(self, ulpdu):
        super().send(ulpdu)
        if ulpdu[1] & 0xF == wire.TERMINATE:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise HangUp


def test_a_reset_behind_the_terminate_breaks_only_a_should():
    with modelled("responder", stream=Resets) as (_, target):
        found = results(target, runner.choose("responder", ["5040", "5041/7.1"]))
    assert list(verdicts(found, "fail")) == ["closes-gracefully"]


class Revision1(Stream):
    """It knows only RFC 5044, holds that it can work with revision 2, and serves no Reads."""

    def respond(self):
        self.fill(20)
        self.buffer[16] &= ~wire.S
        self.startup(wire.REQUEST_KEY, wire.REPLY_KEY)
        self.sock.sendall(wire.reply(self.flags(), 1, b""))

    def read_request(self, body):
        raise Fatal(NO_BUFFER)

    def server(self):
        yield
        raise HangUp


def test_a_peer_without_revision_2_or_reads_is_skipped():
    with modelled("responder", stream=Revision1) as (_, target):
        found = results(target, runner.choose("responder", ["6581", "5040/5.2.1/empty-read"]))
    assert (verdicts(found, "fail"), list(verdicts(found, "pass"))) == ({}, ["revision-1"])


class Crashes(Stream):
    def terminate(self, code):
        self.model.stop()


@pytest.mark.parametrize("role", ROLES)
def test_a_crash_does_not_pass_for_dropping_a_bad_fpdu(role):
    cases, found = runner.choose(role, ["crc-checked", "round-trip"]), []
    with modelled(role, stream=Crashes, wait=2) as (_, target), pytest.raises(Gone):
        found += runner.run(target, cases)
    assert [result.verdict for result in found] == ["fail", "skip"]
    assert "then the peer was gone" in found[0].actual
