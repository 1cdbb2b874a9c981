"""How calls raise the error that ended a connection, a listener or a request."""

import copy
import weakref

from iwarp._errors import ConnectionLost, Error, Timeout

_raised: weakref.WeakSet[Error] = weakref.WeakSet()


def to_raise(ending: Error) -> Error:
    """A copy, since one exception that is raised in many places would gather tracebacks.

    Programs retry after a `Timeout`, so only the first call gets one.
    """
    if ending in _raised:
        return afterwards(ending)
    if isinstance(ending, Timeout):
        _raised.add(ending)
    return copy.copy(ending)


def afterwards(ending: Error) -> Error:
    """The error of work that came too late to have timed out."""
    if isinstance(ending, Timeout):
        return ConnectionLost(f"the connection has ended: {ending}")
    return ending
