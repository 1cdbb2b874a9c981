"""What may not have reached the peer, and what the application has been told."""

from iwarp._errors import Closed, Error, Terminated
from iwarp.rdmap._work import SendWork


class Delivery:
    """`close` raises only for a loss that no call, completion or event has reported."""

    __slots__ = ("_buffered", "_late", "_lost", "reported")

    def __init__(self) -> None:
        self._buffered: SendWork | None = None  # the last whose call returned before it was sent
        self._lost: Error | None = None  # why the peer may lack something that we sent
        self._late: Error | None = None  # the same, though it is still being delivered
        self.reported: Error | None = None

    def buffer(self, work: SendWork) -> None:
        """Notes a Send or Write that goes on from a copy, so that its call could return."""
        self._buffered = work

    @property
    def has_buffered_send(self) -> bool:
        return bool(self._buffered and not self._buffered.done)

    def lose(self, error: Error) -> None:
        self._lost = error

    def be_late(self, error: Error | None) -> None:
        """With None, says that it has caught up."""
        self._late = error

    def report(self, error: Error) -> None:
        self.reported = error

    def unreported_loss(self, ending: Error | None, reported: Error | None) -> Error | None:
        """`ending` is how an established connection ended, and `reported` what was known of it."""
        if not (ending or self._buffered):
            return None
        refusal = ending if isinstance(ending, Terminated) and ending.sender == "peer" else None
        loss = refusal or self._lost or self._late
        loss = loss or (self._buffered.error if self._buffered else None)
        told = reported is loss or (reported and not isinstance(reported, Closed))
        return None if told else loss
