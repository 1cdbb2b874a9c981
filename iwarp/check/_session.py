"""One connection, as every case may use it. `Link` adds what only the built-in ones need."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from iwarp._arguments import Buffer
from iwarp.mpa import StartupFrame
from iwarp.testing import Peer, Segment

Role: TypeAlias = Literal["responder", "initiator"]


class Session(ABC):
    """One connection to the peer under test, which is closed when the case ends.

    A method raises `Failed` if the peer stays silent, closes, or sends anything but what is due.
    `peer` is the `iwarp.testing.Peer` beneath the session, for whatever the methods cannot do.
    """

    peer: Peer

    @abstractmethod
    def handshake(
        self,
        *,
        private_data: Buffer | None = None,
        revision: int | None = None,
        crc: bool | None = None,
        markers: bool | None = None,
        rtr: str | Iterable[str] | None = None,
        ird: int | None = None,
        ord: int | None = None,
    ) -> StartupFrame:
        """Completes the MPA set-up, with the RTR if one is agreed, and returns the peer's frame.

        The options are those of `iwarp.connect`. One that is left out keeps the value that the
        built-in cases use.
        """

    @abstractmethod
    def send(
        self,
        *segments: Segment,
        msn: int | None = None,
        crc: int | Literal["good", "bad"] | None = None,
        markers: bool | Sequence[int] | None = None,
        pad: int = 0,
        cuts: Iterable[int] = (),
    ) -> None:
        """Sends one FPDU for each segment. The options are those of `Peer.send`."""

    @abstractmethod
    def recv(self, timeout: float | None = None) -> Segment:
        """Returns the next tagged segment, or the next untagged message with its segments joined.

        It passes over empty Writes, and answers empty Reads, since a stack may send those at will.
        """

    @abstractmethod
    def read(self, stag: int, offset: int, length: int) -> bytes:
        """Reads the peer's memory. The case is skipped if the peer serves no Reads."""

    @abstractmethod
    def expect(self, op: str) -> Segment:
        """Returns what `recv` returns, which must be of this operation, such as "send"."""

    @abstractmethod
    def expect_nothing(self) -> None:
        """Requires silence on an open connection, for a twentieth of the timeout."""

    @abstractmethod
    def expect_terminate(self, *codes: tuple[int, int, int]) -> str:
        """Requires a Terminate, and returns it in words.

        Each code is a layer, an error type and an error code, and the Terminate must have one of
        them. With no codes, any that the RFCs define will do.
        """

    @abstractmethod
    def expect_close(self) -> str:
        """Requires a FIN or a reset with no message before it, and returns in words which came."""
