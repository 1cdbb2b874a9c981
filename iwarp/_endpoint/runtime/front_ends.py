"""Stand-ins for a front end's classes, which the shared code cannot import without a circle.

`iwarp` and `iwarp.aio` each put their own classes in, for type checkers.
"""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # `typing` has defaults only from Python 3.13 on
    import typing_extensions

    ConnectionT = typing_extensions.TypeVar("ConnectionT", default=Any)
    RequestT = typing_extensions.TypeVar("RequestT", default=Any)
    QueueT = typing_extensions.TypeVar("QueueT", default=Any)
else:
    ConnectionT, RequestT, QueueT = TypeVar("ConnectionT"), TypeVar("RequestT"), TypeVar("QueueT")
