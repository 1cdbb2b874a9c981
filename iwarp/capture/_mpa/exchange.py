"""What the two directions of a TCP connection share: whether it is iWARP, and who is who."""

from collections.abc import Callable

from iwarp._addresses import Address
from iwarp.capture._mpa.stream import Stream
from iwarp.capture._observer import Observer
from iwarp.capture._records import Sender
from iwarp.capture._tcp.extent import Extent
from iwarp.capture._tcp.window import Batch
from iwarp.mpa import StartupFrame


class Exchange:
    __slots__ = (
        "_active",
        "_observe",
        "extent",
        "observer",
        "reply",
        "request",
        "streams",
    )

    def __init__(
        self,
        extent: Extent,
        observe: Callable[["Exchange"], Observer],
        batch: Batch,
    ) -> None:
        self.extent, self._observe = extent, observe
        self.streams = Stream(self, batch), Stream(self, batch)
        self._active: Stream | None = None  # the one that sent the first SYN
        self.observer: Observer | None = None
        self.request: StartupFrame | None = None
        self.reply: StartupFrame | None = None

    @property
    def is_iwarp(self) -> bool:
        return self.observer is not None

    @property
    def buffered(self) -> int:
        return sum(stream.window.cost for stream in self.streams)

    def peer(self, stream: Stream) -> Stream:
        return self.streams[stream is self.streams[0]]

    def stream(self, sender: Sender) -> Stream:
        return self.streams[self.streams[0].sender != sender]

    def address(self, sender: Sender) -> Address:
        return self.extent.addresses()[self.streams[0].sender != sender]

    def opened(self, stream: Stream, *, active: bool) -> None:
        self._active = self._active or (stream if active else self.peer(stream))

    def started(self, stream: Stream, frame: StartupFrame) -> Observer:
        if frame.reply:
            self.reply = frame
        else:
            self.request = frame
        observer = self.confirm(self.peer(stream) if frame.reply else stream)
        # Either side's C turns CRCs on; M asks for the other's markers (RFC 5044 section 7.1.1).
        for each in self.streams:
            each.framing.steady = False
            if frame.crc or (self.request and self.reply and not self.request.crc):
                each.framing.crc = frame.crc
        self.peer(stream).framing.markers = frame.markers
        return observer

    def confirm(self, initiator: Stream | None = None) -> Observer:
        """This is iWARP. With neither a startup frame nor a SYN, the higher port initiated it."""
        if not self.observer:
            first, second = self.extent.ports
            initiator = initiator or self._active or self.streams[first < second]
            initiator.sender, self.peer(initiator).sender = "initiator", "responder"
            self.observer = self._observe(self)
            for stream in self.streams:
                if stream.ending:
                    self.observer.ended(stream.sender, stream.ending[0], reset=stream.ending[1])
        return self.observer

    def finish(self) -> None:
        for stream in self.streams:
            stream.conclude()
        if self.observer:
            self.observer.finish()
            self.observer = None  # we are kept, so that late duplicates are known for such
