"""The peer under test: how a connection to it is had, and what it has shown that it can do."""

import select
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from iwarp._addresses import Address, show
from iwarp._errors import Timeout, Unreachable
from iwarp._pcap.writer import Excerpt, Recording
from iwarp.check._application import Application, Memory, sink_of
from iwarp.check._applications import Rping, by_name
from iwarp.check._dialogue import Dialogue, EmptyReads
from iwarp.check._frames import USUAL_REQUESTS
from iwarp.check._link import Link
from iwarp.check._quirks import Tolerance
from iwarp.check._target import Target
from iwarp.check._verdicts import (
    Failed,
    Gone,
    HungUp,
    Refused,
    Silence,
    Skipped,
    Unexpected,
    Unreadable,
    code_of,
    is_denial,
    preparing,
    require,
)
from iwarp.testing import Peer, Segment
from iwarp.testing._peer import locate


@dataclass(frozen=True, kw_only=True)
class Settings:
    timeout: float
    wait: float = 60  # for each connection of an initiator's
    case_timeout: float | None = None
    application: type[Application] | None = None  # None tries rping, and then empty Reads
    private_data: bytes | None = None  # None leaves it to the application
    crc: bool = True
    tolerate: frozenset[str] = frozenset()
    port_mapper: bool | None = None  # as for `connect` and `listen`


class SurveyedTarget(Target):
    def __init__(
        self,
        where: Address | socket.socket,
        settings: Settings,
        *,
        pcap: Recording | None = None,
        keeps_traffic: bool = False,
    ) -> None:
        """A responder is at an address. An initiator comes to a listening socket."""
        self.role = "responder" if isinstance(where, tuple) else "initiator"
        self.name = show(where) if isinstance(where, tuple) else ""  # or, later, its host
        self.settings, self.timeout, self.pcap = settings, settings.timeout, pcap
        self.tolerance = Tolerance(settings.tolerate)
        self._where, self._wait = where, settings.wait
        self._real: Address | None = None  # a responder's, once its port mapper has been asked
        self._kind = settings.application or by_name(self.role)["rping"]
        self.is_rping = issubclass(self._kind, Rping)
        self._protocol = f"{'rping' if self.is_rping else self._kind.__name__.lower()}'s protocol"
        given = settings.private_data
        self.private_data = data = self._kind.private_data if given is None else given
        self._requests = [
            replace(each, crc=settings.crc, private_data=data) for each in USUAL_REQUESTS
        ]
        self.traffic = Excerpt(pcap) if keeps_traffic else None
        self.is_surveyed = False
        self.request = self._requests[0]  # that a responder accepts, or that an initiator sent
        self.answerer: type[Application] | None = None  # what makes the peer answer
        self.has_answered = self.application_began = False
        self.why_broken = ""  # what stopped the application's protocol
        self._links: list[Link] = []

    # Before the cases, and between them

    def survey(self) -> None:
        """Finds a Request that works, and a way to make the peer answer. Raises `Gone`."""
        self.is_surveyed = True
        if self.role == "responder":
            self._find_request()
        for kind in (self._kind, EmptyReads):
            try:
                self._try(kind)
            except (Failed, Skipped) as failure:
                self.why_broken = self.why_broken or str(failure)
            else:
                self.answerer = kind
                return
            finally:
                self.release()
            # If rping breaks off halfway, `round-trip` fails. With another, cases would only skip.
            if self.settings.application and not (self.is_rping and self.application_began):
                raise Gone(f"the peer does not speak {self._protocol}: {self.why_broken}")

    def _find_request(self) -> None:
        failures = []
        for request in self._requests:
            self.request, is_mpa = request, True
            try:
                # A responder that knows only RFC 5044 may answer any Request in revision 1.
                if self.connect().shake().revision >= 2 or not self.request.s:
                    self.has_answered = True
                    return
                failures.append("a Reply with revision 1 to a Request with revision 2")
            except Failed as failure:
                failures.append(str(failure))
                is_mpa = isinstance(failure, Refused)
            finally:
                self.release()
            if not (is_mpa or self._real) and self._ask_mapper():
                self._find_request()
                return
        text = f"the peer accepts no MPA Request of revision 2 or 1: {failures[0]}"
        if failures[0].startswith("a rejection") and not self.request.private_data:
            text += "; if its application needs private data, give --private-data or --application"
        if self.request.crc and not failures[0].startswith(("no MPA", "the peer")):
            text += "; if it has no CRCs, give --no-crc"
        raise Gone(text)

    def _ask_mapper(self) -> bool:
        """Returns whether it gives another port than the one in use."""
        assert isinstance(self._where, tuple)
        in_use = self._real or self._where
        if self.settings.port_mapper is not False:
            pcap: Any = self.pcap
            try:
                self._real = locate(self._where, self.timeout, pcap)
            except Unreachable as error:
                raise Gone(str(error)) from None
        return (self._real or self._where) != in_use

    def _try(self, kind: type[Application]) -> None:
        try:
            link = self.connect()
        except Failed as failure:
            raise Gone(f"the peer sent no usable MPA Request: {failure}") from None
        if self.role == "initiator":
            self.request = link.theirs
        link.handshake()
        if kind is EmptyReads:
            Dialogue(link, kind).application.begin()
            return
        if link.initiator and link.theirs.peer_to_peer and link.ird:
            Dialogue(link, EmptyReads).turn()  # siw can crash if its first FPDUs draw a Terminate
        dialogue = Dialogue(link, kind)
        if self.is_rping and link.initiator:
            dialogue.turn()  # half of its `begin`, so that a broken Write fails `round-trip`
        else:
            dialogue.application.begin()
        self.application_began = True
        dialogue.turn()

    @property
    def speaks_rping(self) -> bool:
        return self.is_rping and self.answerer is self._kind

    @property
    def nature(self) -> str:
        """What the survey found."""
        if self.answerer is self._kind:
            return f"speaks {self._protocol}"
        reads = "answers" if self.answerer else "does not answer"
        return f"{reads} empty Reads; {self._protocol} broke off: {self.why_broken}"

    def confirm_alive(self) -> None:
        """Raises `Gone` if a responder no longer shakes hands, or an initiator does not return."""
        if not isinstance(self._where, tuple):
            # Its connection is left for the next case to take.
            if not select.select([self._where], [], [], min(self._wait, 1e6))[0]:
                raise Gone(f"nobody connected within {self._wait:g} s")
            return
        try:
            link = self.connect()
            link.shake()
            with suppress(Failed, Skipped):
                self.begin(link)
        except Failed as failure:
            # With no survey, our Request is not known to be one that the peer accepts.
            if self.is_surveyed or not isinstance(failure, Refused | HungUp):
                raise Gone(str(failure)) from None
        finally:
            self.release()

    def release(self) -> bool:
        """Closes the connections. Returns whether the peer's last act was silence or a close."""
        silent = any(link.fell_silent for link in self._links)
        while self._links:
            self._links.pop().close()
        return silent

    # For the cases

    def connect(self) -> Link:
        """A connection on which we have sent nothing."""
        pcap: Any = self.traffic or self.pcap
        try:
            if isinstance(self._where, tuple):
                peer = self._dial(self._where, pcap)
            else:
                peer = Peer.accept(self._where, timeout=self._wait, pcap=pcap)
        except (Unreachable, Timeout) as error:
            raise Gone(str(error)) from None
        peer.timeout = self.timeout
        if self.role == "responder":
            link = Link(peer, self.request, self.tolerance, initiator=True)
        else:
            link = Link(peer, self._requests[0], self.tolerance, initiator=False)
            with suppress(OSError):  # it has gone already
                self.name = peer.sock.getpeername()[0]
        self._links.append(link)
        if not link.initiator:
            link.receive_startup()
        return link

    def _dial(self, named: Address, pcap: Any) -> Peer:
        if not (self.is_surveyed or self._real):  # nothing else would show that it is not MPA
            self._ask_mapper()
        timeout = max(self.timeout, 2)  # TCP may have to send its SYN again
        dial = partial(Peer.connect, timeout=timeout, pcap=pcap, port_mapper=False)
        try:
            return dial(*self._real or named)
        except Unreachable:  # a mapped listener that has restarted has another port
            if not self._ask_mapper():
                raise
        return dial(*self._real or named)

    def application(self) -> Application:
        link = self.connect()
        link.handshake()
        return self._kind(link)

    def begin(self, link: Link) -> Dialogue:
        """Goes from the startup frames to where the peer has been heard."""
        self._need_answerer()
        link.pass_rtr()
        return self.converse(link)

    def converse(self, link: Link) -> Dialogue:
        """As `begin`, once the RTR has passed."""
        dialogue = Dialogue(link, self._need_answerer())
        dialogue.application.begin()
        return dialogue

    def open(self, **changes: Any) -> Dialogue:
        """A working connection."""
        self._need_answerer()
        with preparing():
            link = self.connect()
            link.shake(**changes)
            return self.begin(link)

    def open_application(self) -> Dialogue:
        """A working connection, whose prompts are Sends."""
        self._need_application()
        return self.open()

    def open_unbegun(self) -> Dialogue:
        """A connection on which nothing has been said to the application."""
        self._need_application()
        with preparing():
            link = self.connect()
            link.handshake()
        return Dialogue(link, self._kind)

    def open_memory(self, least: int = 16, *, reads: bool = True) -> tuple[Dialogue, Memory]:
        """A working connection, and a buffer of the peer's that has been tried.

        A case that only Writes passes `reads=False`, since a Read's sink need not be readable.
        """
        if reads and self.lends_sink:
            link, sink = self.open_used_sink()
            with preparing():
                _try_reading(link, sink)
        dialogue = self.open_unbegun()
        with preparing():
            memory = dialogue.application.memory()
            if memory.length < least:
                raise Skipped(f"this needs a buffer of {least} octets, not {memory.length}")
            if reads or self.is_rping:  # a turn would make rping use its buffer
                _try_reading(dialogue.link, memory)
            else:
                _try_writing(dialogue, memory)
        return dialogue, memory

    @property
    def lends_sink(self) -> bool:
        """Whether the only memory to be had is the sink of a Read that we leave unanswered."""
        return self._kind.memory is Application.memory

    def open_used_sink(self) -> tuple[Link, Memory]:
        """A working connection, and the sink of a Read that is over. It must not be written.

        A Read that may be refused goes here. If siw refuses one while a Read of its own is
        outstanding, it never completes that, and Linux's NVMe target cannot free the queue.
        """
        dialogue = self.open_unbegun()
        with preparing():
            read, data = dialogue.application.make_read()
            dialogue.link.send(read.response(data))
            dialogue.application.finish_read()
            return dialogue.link, sink_of(read)

    def need_revision_2(self) -> None:
        if not self.request.s:
            raise Skipped("the peer does not use the enhanced set-up of revision 2")

    def _need_application(self) -> None:
        if self.answerer is not self._kind:
            raise Skipped(f"this needs {self._protocol}, which broke off: {self.why_broken}")

    def _need_answerer(self) -> type[Application]:
        if not self.answerer:
            text = f"the peer answers neither {self._protocol} nor an empty Read"
            raise Skipped(f"{text}: {self.why_broken}")
        return self.answerer


def _try_reading(link: Link, memory: Memory) -> None:
    try:
        link.read(memory.stag, memory.offset, 8)
    except Unexpected as refusal:
        require(is_denial(refusal.segment), str(refusal))
        raise Unreadable(f"the peer's buffer may not be read: {refusal}") from None
    except HungUp as end:
        require(link.may_close(), str(end))
        raise Unreadable(f"the peer's buffer may not be read: {end}") from None


def _try_writing(dialogue: Dialogue, memory: Memory) -> None:
    dialogue.link.send(Segment("write", bytes(8), stag=memory.stag, offset=memory.offset))
    try:
        dialogue.turn()
    except Unexpected as refusal:
        require(code_of(refusal.segment), str(refusal))
        raise Skipped(f"the peer's buffer may not be written: {refusal}") from None
    except (Silence, HungUp) as end:
        raise Skipped(f"the application answers nothing while it lends a buffer: {end}") from None
