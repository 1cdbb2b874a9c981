"""What every case may rely on. `SurveyedTarget` adds what only the built-in ones need."""

from abc import ABC, abstractmethod

from iwarp.check._application import Application
from iwarp.check._session import Role, Session


class Target(ABC):
    """The peer under test, as a case is given it.

    `role` is "responder" or "initiator". `timeout` is the seconds allowed for each of its answers.
    A case may change `timeout` before it connects, and the change ends with the case.
    """

    role: Role
    timeout: float

    @abstractmethod
    def connect(self) -> Session:
        """Opens a TCP connection to a responder, or takes an initiator's next one and its Request.

        Nothing is sent until you call the session's `handshake`.
        """

    @abstractmethod
    def application(self) -> Application:
        """Connects, shakes hands, and returns the `--application` on that session.

        Nothing is said to the application until you call one of its methods, such as `begin`.
        """
