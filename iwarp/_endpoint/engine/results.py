"""What an engine gives the application. The C engine makes these from their fields in order."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple

from iwarp._endpoint.runtime.front_ends import ConnectionT
from iwarp._errors import Error
from iwarp.rdmap._work import Op


class Message(NamedTuple):
    """One message from the peer, as `recv` returns it.

    `data` is the payload of a Send, and `solicited` says whether the peer marked it so.
    `invalidated` is the STag of ours that the Send invalidated, if any. For Immediate Data,
    `immediate` holds the 8 octets and `data` is empty.
    """

    data: bytes
    solicited: bool = False
    invalidated: int | None = None  # the STag of ours that it invalidated
    immediate: bytes | None = None  # the 8 octets of Immediate Data, which has no other data


class Status(StrEnum):
    """Whether work was done, or was flushed because its connection ended first."""

    DONE = "done"
    FLUSHED = "flushed"  # the connection ended first; the completion's `error` says how


@dataclass(slots=True)
class Completion(Generic[ConnectionT]):
    """The report that a posted work request has finished. Its buffers are yours again.

    `id` is what you posted it with, and `length` counts the octets of its payload. If the work was
    flushed, `error` says why. `connection` is None for a receive that was flushed from a shared
    queue.

    A receive has the `solicited`, `invalidated` and `immediate` of a `Message`. If it came from a
    ring of receives, `data` holds the message. For an atomic, `original` is the old value.
    """

    id: Any
    op: Op
    connection: ConnectionT | None  # None for a receive that was flushed from a shared queue
    length: int = 0
    error: Error | None = None
    solicited: bool = False
    invalidated: int | None = None  # the STag of ours that the received Send invalidated
    immediate: bytes | None = None  # the 8 octets of received Immediate Data
    original: int | None = None  # what the target of an atomic held before
    data: bytes | None = None  # the Send itself, if a ring of receives took it

    @property
    def status(self) -> Status:
        """`Status.FLUSHED` if there is an `error`, and otherwise `Status.DONE`."""
        return Status.FLUSHED if self.error else Status.DONE
