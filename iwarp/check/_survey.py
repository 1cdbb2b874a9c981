"""The peer under test: how a connection to it is had, and what it has shown that it can do."""

import select
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

from iwarp._addresses import Address
from iwarp._errors import Timeout, Unreachable
from iwarp._pcap.writer import Excerpt, Recording
from iwarp.check._dialogue import Dialogue, Memory, WithClient, WithServer
from iwarp.check._frames import USUAL_REQUESTS
from iwarp.check._interfaces import Target
from iwarp.check._link import Link
from iwarp.check._verdicts import (
    Failed,
    Gone,
    HungUp,
    Refused,
    Skipped,
    Unexpected,
    is_denial,
    preparing,
    require,
)
from iwarp.testing import Peer


class SurveyedTarget(Target):
    def __init__(
        self,
        where: Address | socket.socket,
        *,
        timeout: float,
        wait: float = 60,
        private_data: bytes = b"",
        pcap: Recording | None = None,
        keeps_traffic: bool = False,
    ) -> None:
        """A responder is at an address. An initiator comes to a socket, within `wait` seconds."""
        self.role = "responder" if isinstance(where, tuple) else "initiator"
        self.timeout = timeout
        self._where, self._wait, self._pcap = where, wait, pcap
        self._rping = WithServer if self.role == "responder" else WithClient
        self._private_data = private_data
        self._requests = [replace(each, private_data=private_data) for each in USUAL_REQUESTS]
        self.traffic = Excerpt(pcap) if keeps_traffic else None
        self.is_surveyed = False
        self.request = self._requests[0]  # that a responder accepts, or that an initiator sent
        self.dialogue: type[Dialogue] | None = None
        self.has_answered = self.began_rping = False
        self.why_no_rping = ""
        self._links: list[Link] = []

    # Before the cases, and between them

    def survey(self) -> None:
        """Finds a Request that works, and a way to make the peer answer. Raises `Gone`."""
        self.is_surveyed = True
        if self.role == "responder":
            self._find_request()
        for dialogue in (self._rping, Dialogue):
            try:
                self._try(dialogue)
            except (Failed, Skipped) as failure:
                self.why_no_rping = self.why_no_rping or str(failure)
            else:
                self.dialogue = dialogue
                return
            finally:
                self.release()

    def _find_request(self) -> None:
        failures = []
        for request in self._requests:
            self.request = request
            try:
                # A responder that knows only RFC 5044 may answer any Request in revision 1.
                if self.connect().shake().revision >= 2 or not self.request.s:
                    self.has_answered = True
                    return
                failures.append("a Reply with revision 1 to a Request with revision 2")
            except Failed as failure:
                failures.append(str(failure))
            finally:
                self.release()
        text = f"the peer accepts no MPA Request of revision 2 or 1: {failures[0]}"
        if failures[0].startswith("a rejection") and not self._private_data:
            text += "; if its application needs private data, give --private-data"
        raise Gone(text)

    def _try(self, kind: type[Dialogue]) -> None:
        try:
            link = self.connect()
        except Failed as failure:
            raise Gone(f"the peer sent no usable MPA Request: {failure}") from None
        if self.role == "initiator":
            self.request = link.theirs
        link.handshake()
        dialogue = kind(link)
        if link.initiator and link.theirs.peer_to_peer and kind.is_rping and link.ird:
            Dialogue(link).turn()  # siw can crash if its first FPDUs draw a Terminate
            link.ignores_sends = False
        if kind.is_rping:
            (dialogue.turn if link.initiator else dialogue.begin)()
            self.began_rping = True
            dialogue.turn()
        else:
            dialogue.begin()

    @property
    def nature(self) -> str:
        """What the survey found."""
        if self.dialogue is self._rping:
            return "speaks rping's protocol"
        reads = "answers" if self.dialogue else "does not answer"
        return f"{reads} empty Reads; rping's protocol broke off: {self.why_no_rping}"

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
        pcap: Any = self.traffic or self._pcap
        try:
            if isinstance(self._where, tuple):  # TCP may have to send its SYN again
                peer = Peer.connect(*self._where, timeout=max(self.timeout, 2), pcap=pcap)
            else:
                peer = Peer.accept(self._where, timeout=self._wait, pcap=pcap)
        except (Unreachable, Timeout) as error:
            raise Gone(str(error)) from None
        peer.timeout = self.timeout
        link = Link(peer, self.request if self.role == "responder" else None, self._private_data)
        self._links.append(link)
        if not link.initiator:
            link.receive_startup()
        return link

    def begin(self, link: Link) -> Dialogue:
        """Goes from the startup frames to where the peer has been heard."""
        self._need_dialogue()
        link.pass_rtr()
        return self.converse(link)

    def converse(self, link: Link) -> Dialogue:
        """As `begin`, once the RTR has passed."""
        dialogue = self._need_dialogue()(link)
        dialogue.begin()
        return dialogue

    def open(self, **changes: Any) -> Dialogue:
        """A working connection."""
        self._need_dialogue()
        with preparing():
            link = self.connect()
            link.shake(**changes)
            return self.begin(link)

    def open_rping(self) -> Dialogue:
        if self.dialogue is not self._rping:
            raise Skipped(f"this needs rping's protocol, which broke off: {self.why_no_rping}")
        return self.open()

    def rping_on(self, link: Link) -> Dialogue:
        return self._rping(link)

    def open_memory(self, least: int = 16) -> tuple[Dialogue, Memory]:
        """A working connection, and a buffer of the peer's that has been read from."""
        dialogue = self.open_rping()
        with preparing():
            memory = dialogue.memory()
            if memory.length < least:
                raise Skipped(f"this needs a buffer of {least} octets, not {memory.length}")
            try:
                dialogue.link.read(memory.stag, memory.offset, 8)
            except Unexpected as refusal:
                require(is_denial(refusal.segment), str(refusal))
                raise Skipped(f"the peer's buffer may not be read: {refusal}") from None
        return dialogue, memory

    def need_revision_2(self) -> None:
        if not self.request.s:
            raise Skipped("the peer does not use the enhanced set-up of revision 2")

    def _need_dialogue(self) -> type[Dialogue]:
        if not self.dialogue:
            raise Skipped(
                f"the peer answers neither as rping nor an empty Read: {self.why_no_rping}"
            )
        return self.dialogue
