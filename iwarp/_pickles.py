"""The names under which public values and errors are pickled, and shown in tracebacks."""

from dataclasses import is_dataclass
from enum import Enum
from typing import Any


def publish(package: dict[str, Any], *value_bases: type) -> None:
    """Takes a package's globals, and names its values and errors as users import them.

    A value is a dataclass, an enum, a named tuple, or a subclass of one of `value_bases`. The
    other classes keep their own modules, which is where `inspect` looks for their source.
    """
    bases = Exception, Enum, tuple, *value_bases
    for name in package["__all__"]:
        item = package[name]
        is_value = isinstance(item, type) and (is_dataclass(item) or issubclass(item, bases))
        if is_value and "._" in item.__module__:
            item.__module__ = package["__name__"]
