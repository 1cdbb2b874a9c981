"""What a connection reports. Finished work is reported as itself."""

from dataclasses import dataclass

from iwarp._errors import Error
from iwarp.mpa._negotiation import Negotiated
from iwarp.mpa._startup import StartupFrame
from iwarp.rdmap._work import Work


@dataclass(frozen=True, slots=True)
class Requested:
    """An MPA Request has arrived. Call `accept` or `reject`."""

    request: StartupFrame


@dataclass(frozen=True, slots=True)
class FallBack:
    """The peer hung up on revision 2. Open a new TCP connection and call `initiate` again."""

    reason: str


@dataclass(frozen=True, slots=True)
class Established:
    """Set-up is complete. For a responder, that includes the RTR if one was agreed."""

    negotiated: Negotiated


@dataclass(frozen=True, slots=True)
class Ended:
    """Comes after all the work posted so far. In an orderly end, `error` is a `Closed`."""

    error: Error


Event = Requested | FallBack | Established | Ended | Work
