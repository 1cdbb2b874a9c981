"""A connection, with the means to make the peer show what it has received.

A case takes a `prompt`, sends it in whatever odd way it is about, and waits until it is `answered`.
"""

from iwarp.check._application import Application
from iwarp.check._link import EMPTY_READ, Link
from iwarp.testing import Segment

# The cases cut a prompt as far as its 13th octet, and put no more than one marker in it.
_PROMPT_SIZES = range(16, 401)


class EmptyReads(Application):
    """For an application of which nothing is known. The device answers these by itself."""

    session: Link

    def begin(self) -> None:
        if not (self.session.initiator or self.session.seen):
            self.session.recv_fpdu()  # RFC 5044 section 7.1.2, rule 4
        self.turn()

    def prompt(self) -> Segment:
        self.session.need_reads()
        return EMPTY_READ

    def answered(self) -> None:
        self.session.response_to(EMPTY_READ)


class Dialogue:
    def __init__(self, link: Link, kind: type[Application]) -> None:
        self.link, self.application = link, kind(link)
        link.ignores_sends = kind is EmptyReads

    def prompt(self) -> Segment:
        prompt = self.application.prompt()
        is_send = isinstance(prompt, Segment) and prompt.op == "send"
        if not (prompt is EMPTY_READ or (is_send and len(prompt.payload) in _PROMPT_SIZES)):
            raise TypeError(f"a prompt must be a Send of 16 to 400 octets, not {prompt!r}")
        return prompt

    def answered(self) -> str:
        self.application.answered()
        return "the peer answered"

    def turn(self) -> str:
        self.link.send(self.prompt())
        return self.answered()
