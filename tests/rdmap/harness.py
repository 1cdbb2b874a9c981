"""Drives the state machine by hand, against the tests' model of the wire."""

from collections import deque

from iwarp import rdmap
from iwarp.mpa import Offer
from tests import wire


class Posted(deque):
    def take(self):
        return self.popleft() if self else None


class Machine:
    def __init__(self, **options):
        self.conn = rdmap.Connection(**options)
        self.now = 0.0

    def records(self):
        found = []
        while data := self.conn.data_to_send():
            found.append(bytes(data))
            self.conn.sent(len(data))
        return found

    def output(self):
        return b"".join(self.records())

    def segments(self):
        return wire.segments(self.output(), crc=self.conn.negotiated.crc)

    def raw(self, data):
        self.conn.receive_data(data, self.now)

    def feed(self, *ulpdus):
        self.raw(wire.stream(ulpdus))

    def events(self, kind=object):
        found = [event for event in self.conn.events if isinstance(event, kind)]
        self.conn.events.clear()
        return found

    def post(self, work):
        self.conn.post(work)
        return work

    def fail(self, error):
        """As an endpoint does for a fault of its own."""
        self.conn._stream.fail(error)
        self.conn._advance()

    def run_until(self, end):
        """Lets time pass, and returns when each segment was sent."""
        found = []
        while (deadline := self.conn.deadline) is not None and deadline <= end:
            self.now = deadline
            self.conn.tick(deadline)
            found += [(deadline, segment) for segment in self.segments()]
        self.now = end
        return found

    def terminate(self):
        """The Terminate that it sent last of all, which must match its own error."""
        *_, segment = self.segments()
        error = self.conn.error
        assert (error.layer, error.etype, error.code, error.sender) == (*segment.code, "local")
        assert self.conn.finished_sending
        assert self.events(rdmap.Ended) == [rdmap.Ended(error)]
        return segment


def initiator(reply=None, *, offer=None, **options):
    """One that has had its Reply, and has sent nothing since."""
    machine = Machine(**options)
    machine.conn.initiate(Offer(**{"rtr": None} if offer is None else offer), 0.0)
    machine.request = machine.output()
    machine.raw(reply or wire.reply())
    return machine


def responder(request=None, *, offer=None, accept=None, **options):
    """One that has sent its Reply."""
    machine = Machine(**options)
    machine.raw(request or wire.request())
    machine.conn.accept(Offer(**offer or {}), 0.0, **accept or {})
    machine.reply = bytes(machine.conn.data_to_send())
    machine.conn.sent(len(machine.reply))
    return machine


def established(**options):
    """A responder that has had a first FPDU, and so may send."""
    machine = responder(**options)
    machine.feed(wire.write(1, 0))
    machine.events()
    return machine
