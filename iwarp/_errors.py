"""The exceptions that users see. A caller's own mistake is a ValueError or TypeError instead."""

from typing import Literal


class Error(Exception):
    """The base of all of iwarp's exceptions."""


class Closed(Error, ConnectionError):
    """One side closed the connection, listener or queue in an orderly way."""


class ConnectionLost(Error, ConnectionError):
    """The connection broke: TCP failed, or it ended in the middle of a message."""


class ProtocolError(Error, ConnectionError):
    """The peer sent an unusable MPA Request or Reply, or invalidated the wrong STag."""


class Timeout(Error, TimeoutError):
    """A call waited for as long as it was allowed to.

    If the timeout also ended the connection, later calls raise `ConnectionLost`.
    """


class ListenError(Error, OSError):
    """The address could not be listened on. `errno` says why."""


class QueueFull(Error):
    """A queue has no free place, so nothing was posted."""


class Unreachable(Error, ConnectionError):
    """No peer answered. `stage` says where set-up stopped."""

    def __init__(
        self, message: str, *, stage: Literal["resolve", "connect", "handshake"] = "connect"
    ) -> None:
        super().__init__(message)
        self.stage = stage


class SetupTimeout(Unreachable, Timeout):
    """Users catch this as either of its bases."""


class Rejected(Error, ConnectionError):
    """The responder refused the connection. The attributes are what its Reply held."""

    def __init__(
        self,
        message: str,
        *,
        private_data: bytes = b"",
        revision: int = 1,
        crc: bool = False,
        markers: bool = False,
        ird: int | None = None,
        ord: int | None = None,
    ) -> None:
        super().__init__(message)
        self.private_data = private_data
        self.revision = revision
        self.crc = crc
        self.markers = markers
        self.ird = ird
        self.ord = ord


class Terminated(Error, ConnectionError):
    """A Terminate message ended the connection (RFC 5040 section 4.8).

    `sender` is "local" or "peer". `layer`, `etype` and `code` are the reason that the sender meant
    to give. Linux siw swaps the layer and the error type on the wire. Where that leaves a second
    possible meaning, it is in `alternative`. `quoted` is the DDP header that a peer's Terminate
    blames, followed by the Read Request if there is one. It may be empty.
    """

    quoted = b""

    def __init__(
        self,
        message: str,
        *,
        layer: int = 0,
        etype: int = 0,
        code: int = 0,
        sender: Literal["local", "peer"] = "local",
        alternative: tuple[int, int, int] | None = None,
    ) -> None:
        super().__init__(message)
        self.layer = layer
        self.etype = etype
        self.code = code
        self.sender = sender
        self.alternative = alternative
