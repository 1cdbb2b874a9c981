"""Models of three adapters' handshakes, after their Linux drivers. No adapter has been tried.

What firmware does is not in the drivers, so once set up, all three move data in the same way.
"""

import contextlib
import socket
import struct

import iwarp
from iwarp.mpa import Enhanced, Rtr, StartupFrame
from iwarp.testing import Peer, Segment

UNNEGOTIATED = 0x3FFF
OPS = {Rtr.SEND: "send", Rtr.WRITE: "write", Rtr.READ: "read_request"}


class GaveUp(Exception):
    pass


def data_segments(sock):
    """Linux's count of the TCP segments with data that a socket has received."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
    return struct.unpack_from("I", info, 152)[0]


def p2p(ird, ord, *kinds):
    return Enhanced(ird=ird, ord=ord, peer_to_peer=True, rtr=frozenset(kinds))


class Adapter:
    offers = ()
    falls_back = True
    largest_pd = 512

    def __init__(self, *, ird=8, ord=8, private_data=b"adapter"):
        """The arguments are what its application asks for."""
        self.ird, self.ord, self.private_data = ird, ord, private_data
        self.revisions = []  # of each Request that it sent or received
        self.peer = self.rtr = self.told = None  # `told` is the private data that it passes up

    def abort(self, why):
        self.peer.reset()
        raise GaveUp(why)

    def terminate(self, code):
        self.peer.send(Segment.terminate(2, 0, code))
        self.peer.close()
        raise GaveUp(f"Terminate 2/0/{code}")

    def send_frame(self, reply, revision, enhanced):
        fields = {"revision": revision, "enhanced": enhanced, "private_data": self.private_data}
        self.peer.send_startup(StartupFrame(reply=reply, crc=True, **fields))

    def take_frame(self):
        frame = self.peer.recv_startup()
        self.told = frame.private_data
        if len(frame.pack()) - 20 > self.largest_pd:
            self.abort("too much private data")
        return frame

    def connect(self, address, revision=2):
        self.peer = Peer.connect(*address, timeout=20)
        self.revisions.append(revision)
        self.send_frame(False, revision, self.request_block() if revision == 2 else None)
        try:
            reply = self.take_frame()
        except iwarp.ConnectionLost:
            self.peer.close()
            if revision == 2 and self.falls_back:
                return self.connect(address, 1)
            raise GaveUp("reset") from None
        except iwarp.Closed:
            self.abort("closed")
        if reply.rejected:
            self.abort("rejected")
        self.rtr = self.read_reply(reply)
        if self.rtr:
            self.peer.send(rtr := self.rtr_message())
            if self.rtr is Rtr.READ:
                assert self.peer.recv() == rtr.response()
        return None

    def request_block(self):
        return p2p(self.ird, max(self.ord, 1), *self.offers)

    def accept(self, server):
        """Serves connections until one is set up, as a listener would."""
        while True:
            self.peer = Peer.accept(server, timeout=20)
            with contextlib.suppress(GaveUp):
                request = self.take_request()
                break
        block = request.enhanced and self.reply_block(request.enhanced)
        self.send_frame(True, request.revision, block)
        if block and block.peer_to_peer:
            first = self.peer.recv()
            [self.rtr] = [kind for kind in block.rtr if OPS[kind] == first.op]
            assert not (first.source[2] if self.rtr is Rtr.READ else first.payload)
            if self.rtr is Rtr.READ:
                self.peer.send(first.response())

    def take_request(self):
        try:
            return self.take_frame()
        finally:
            self.revisions.append(self.peer.request[17])

    def serve(self, memory):
        """Places Writes, answers Reads and uses each buffer named, until a Send says "done"."""
        with self.peer as peer:
            while (got := peer.recv(skip_empty_writes=True)).payload != b"done":
                if got.op == "write":
                    memory[got.offset : got.offset + len(got.payload)] = got.payload
                elif got.op == "read_request":
                    _, offset, length = got.source
                    peer.send(got.response(memory[offset : offset + length]))
                else:
                    self.use(iwarp.RemoteBuffer.unpack(got.payload))
            with contextlib.suppress(iwarp.Closed):
                while True:
                    peer.recv()

    def use(self, remote):
        """Writes to a buffer of the other side's, reads it, and Sends what it read."""
        self.peer.send(Segment("write", b"model", stag=remote.stag, offset=remote.offset))
        self.peer.send(Segment.read_request(remote.stag, remote.offset, remote.length))
        self.peer.send(Segment("send", self.peer.recv(skip_empty_writes=True).payload))


class Cxgb4(Adapter):
    largest_pd, largest_depth = 256, 32

    def __init__(self, *, mpa_rev=2, p2p_type=Rtr.READ, **options):
        super().__init__(**options)
        self.mpa_rev, self.offers = mpa_rev, [p2p_type]

    def connect(self, address, revision=None):
        super().connect(address, revision or self.mpa_rev)

    def take_frame(self):
        frame = super().take_frame()
        with contextlib.suppress(iwarp.Timeout, iwarp.Closed):
            self.peer.recv(0)
            self.abort("octets behind the startup frame")
        if frame.revision > self.mpa_rev:
            self.abort("revision 2")
        return frame

    def read_reply(self, reply):
        if reply.revision == 1 and self.revisions[-1] == 2:
            self.told = self.told[4:]
        if block := reply.enhanced:
            if block.ord > self.largest_depth:
                self.terminate(6)
            kind = next((kind for kind in (Rtr.WRITE, Rtr.READ) if kind in block.rtr), None)
            if kind not in self.offers:
                self.terminate(7)
        return self.offers[0]  # in revision 1 too, though nothing was agreed

    def rtr_message(self):
        if self.rtr is Rtr.WRITE:
            return Segment("write", stag=1, offset=1)
        return Segment.read_request(1, 1, 0, sink_stag=1, sink_offset=1)

    def reply_block(self, theirs):
        ird, ord = min(max(self.ird, theirs.ord), self.largest_depth), min(self.ord, theirs.ird)
        if theirs.rtr & {Rtr.WRITE, Rtr.READ}:
            return p2p(ird, ord, *self.offers)  # whether or not that one was offered
        return Enhanced(ird=ird, ord=ord)


class Irdma(Adapter):
    offers = Rtr.WRITE, Rtr.READ
    hardware_ird = 127

    def take_frame(self):
        frame = super().take_frame()
        if data_segments(self.peer.sock) > 1:
            self.abort("the frame came in pieces")
        if frame.revision == 2 and not (frame.enhanced and frame.enhanced.rtr & set(self.offers)):
            self.abort("no Write or Read RTR")
        return frame

    def read_reply(self, reply):
        if not (block := reply.enhanced):
            return Rtr.READ  # in revision 1 too
        kind = Rtr.READ if Rtr.READ in block.rtr else Rtr.WRITE
        if UNNEGOTIATED != block.ord > self.ird or (kind is Rtr.READ and not block.ird):
            self.abort("the depths do not fit")
        return kind

    def rtr_message(self):
        if self.rtr is Rtr.WRITE:
            return Segment("write")
        return Segment.read_request(0x1234, 0, 0, sink_stag=0xABCD)

    def reply_block(self, theirs):
        kind = Rtr.READ if Rtr.READ in theirs.rtr else Rtr.WRITE
        if UNNEGOTIATED in (theirs.ird, theirs.ord):
            return p2p(UNNEGOTIATED, UNNEGOTIATED, kind)
        ird = 1 if kind is Rtr.READ and not theirs.ord else self.hardware_ird
        return p2p(ird, min(self.ord, theirs.ird), kind)


class Qed(Adapter):
    offers = tuple(Rtr)
    falls_back = False

    def read_reply(self, reply):
        # It takes the first four octets for the enhanced block, whatever the revision.
        block = Enhanced.unpack(self.peer.reply[20:24])
        self.told = self.peer.reply[24:]
        return next((kind for kind in Rtr if kind in block.rtr), None)  # firmware's choice

    def rtr_message(self):
        return Segment.read_request(0, 0, 0) if self.rtr is Rtr.READ else Segment(OPS[self.rtr])

    def reply_block(self, theirs):
        ird, ord = min(theirs.ord, 32), min(theirs.ird, 32)
        if theirs.peer_to_peer:
            return p2p(ird, ord, *(theirs.rtr or self.offers))  # every kind in common
        return Enhanced(ird=ird, ord=ord)
