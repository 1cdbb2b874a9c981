"""Checks of what callers pass in, so that a mistake is an error at the call."""

import operator
import re
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

if TYPE_CHECKING:
    import typing_extensions

    # NumPy's stubs admit to the buffer protocol only from Python 3.12 on.
    Buffer: TypeAlias = typing_extensions.Buffer | Any
else:
    Buffer = Any

Buffers: TypeAlias = Buffer | list[Buffer] | tuple[Buffer, ...]
Octets: TypeAlias = bytes | bytearray | memoryview

_FIELD_NAME = re.compile(":[^:]*:")


def octets(buffer: Buffer, *, writable: bool = False) -> memoryview:
    """A flat view of a C-contiguous buffer of plain data, which pins it until it is dropped."""
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(f"expected bytes or another buffer, not {type(buffer).__name__}") from None
    if writable and view.readonly:
        raise TypeError(f"the buffer must be writable, and this {type(buffer).__name__} is not")
    if type(buffer) in (bytes, bytearray):
        return view
    # A cast view hides what it holds, so ask the object beneath it too.
    if type(buffer) is memoryview and view.obj is not None:
        _check_plain(memoryview(view.obj))
    _check_plain(view)
    if not view.c_contiguous:
        raise ValueError("the buffer is not C-contiguous")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _check_plain(view: memoryview) -> None:
    if "O" in view.format and "O" in _FIELD_NAME.sub("", view.format):
        raise TypeError("the buffer holds Python object pointers, not plain data")


def views_of(buffers: Buffers, *, writable: bool = False) -> tuple[Buffers, int]:
    """Pins a buffer or a list of them as `octets` does. Returns the views, and their size."""
    if type(buffers) is bytearray:
        return memoryview(buffers), len(buffers)
    if isinstance(buffers, list | tuple):
        views = [octets(buffer, writable=writable) for buffer in buffers]
        return views, sum(map(len, views))
    view = octets(buffers, writable=writable)
    return view, len(view)


def integer(name: str, value: SupportsIndex, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return number


def seconds(name: str, value: float) -> float:
    try:
        usable = value >= 0
    except TypeError:
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}") from None
    if not usable:
        raise ValueError(f"{name} must be 0 or more seconds, not {value}")
    return float(value)
