"""What each upper layer protocol provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from iwarp.capture._records import Message
from iwarp.capture._ulp.parties import Entry, Party
from iwarp.capture._ulp.private_data import Fields
from iwarp.capture._ulp.table import Table


class Malformed(Exception):
    """A Send breaks its protocol's format. The text goes on from "the peer's ... message"."""


class Decoder(ABC):
    """Reads one connection's Sends, and tells the table what they say.

    `read` may raise `Malformed`, and lets `struct.error` out when the octets run short.
    """

    protocol: ClassVar[str]
    title: ClassVar[str]
    ports: ClassVar[tuple[int, ...]]
    head: ClassVar[int] = 1 << 16  # how much of each Send it needs
    transfer_head: ClassVar[int] = 0  # and of each Write and Read Response

    def __init__(self, table: Table, asked: Fields) -> None:
        """`asked` is what the Request's private data says, if that is this protocol's."""
        self._table = table

    @staticmethod
    @abstractmethod
    def fits(body: bytes, length: int, *, likely: bool) -> bool:
        """Whether a Send has this protocol's shape. Less will do if the port makes it `likely`."""

    @abstractmethod
    def read(self, party: Party, message: Message, body: bytes) -> None:
        """Takes a Send of the party's, of which `body` may be only the start."""

    def asking(self, owner: Party, request: Message) -> None:  # noqa: B027
        """Sees a Read Request for the owner's memory, before its bounds are checked."""

    def fetched(self, entry: Entry, message: Message, body: bytes) -> None:  # noqa: B027
        """Takes the first octets that were moved to or from a buffer that holds a header."""

    def missed(self, party: Party) -> None:  # noqa: B027
        """Is told that a Send of the party's is lacking, or could not be read."""
