"""What the cases need from the application behind the device."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from iwarp.check._session import Role, Session
from iwarp.check._verdicts import Skipped, require
from iwarp.testing import Segment


class Memory(NamedTuple):
    """A buffer of the peer's. Unless `exact` is true, it may be longer than `length`."""

    offset: int
    stag: int
    length: int
    exact: bool = True


class Application(ABC):
    """Talks to the application behind the device, on one `session` whose handshake is complete.

    A device shows what it has received only when its application answers. A subclass needs
    `prompt` and `answered`, and each further method that it has opens more cases. A method raises
    `Failed` for what the device did wrong, and `Skipped` for what the application cannot do.

    The first call on a connection is `begin`, `make_read`, `make_doomed_read` or `memory`.
    """

    port: ClassVar[int] = 7174
    """The port to use if none is given."""
    private_data: ClassVar[bytes] = b""
    """What our MPA Request or Reply carries, unless `--private-data` is given."""
    too_long: ClassVar[int | None] = None
    """The length of a Send that fits none of the application's receives, if one is known."""
    only: ClassVar[Role | None] = None
    """The role that the peer must have, if it matters."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def begin(self) -> None:
        """Logs in, if need be. It ends once the peer has sent something. The default is a turn."""
        self.turn()

    @abstractmethod
    def prompt(self) -> Segment:
        """Returns a Send of 16 to 400 octets that the application will answer, and stores nothing.

        The case sends it, perhaps in pieces or with a fault, and may then call `answered`.
        """

    @abstractmethod
    def answered(self) -> None:
        """Waits for the answer to the last prompt."""

    def turn(self) -> None:
        """Sends a prompt, and waits for its answer."""
        self.session.send(self.prompt())
        self.answered()

    def make_read(self) -> tuple[Segment, bytes]:
        """Makes the application Read at least 64 octets, which it will not store.

        Returns the Read Request, unanswered, and the data that it asks for. A case may never
        answer it, and may call `turn` meanwhile.
        """
        raise Skipped("the application cannot be made to Read")

    def make_doomed_read(self) -> tuple[Segment, bytes]:
        """As `make_read`, for a case that spoils the Response or never sends it.

        A faulty device may then hand the application stale memory. Override this if the data of
        `make_read` is something that the application would obey.
        """
        return self.make_read()

    def finish_read(self) -> None:
        """Waits for what follows once the case has sent the Read Response."""
        self.answered()

    def make_write(self) -> None:
        """Makes the application Write, and checks the data. It is called after `finish_read`."""
        raise Skipped("the application cannot be made to Write")

    def memory(self) -> Memory:
        """Returns a buffer that cases may overwrite. The default is a doomed Read's sink."""
        return sink_of(self.make_doomed_read()[0])

    def guarded(self) -> Memory:
        """Returns a buffer that allows no remote access. It is called after `begin`."""
        raise Skipped("the peer names no buffer that is closed to us")


def is_sound(memory: Memory) -> bool:
    return memory.length > 0 and memory.offset + memory.length < 1 << 64


def sink_of(read: Segment) -> Memory:
    response = read.response()
    sink = Memory(response.offset, response.stag, read.source[2], exact=False)
    require(is_sound(sink), "a Read whose sink wraps past 64 bits")
    return sink
