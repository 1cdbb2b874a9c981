"""The names under which public objects are pickled, and shown in tracebacks."""

import sys
from typing import Any

# The first release pickled these modules' classes under the modules' own names.
_MOVED = "completions", "events", "inbox"


def publish(package: dict[str, Any]) -> None:
    """Takes a package's globals. What it exports is then named as users import it."""
    for name in package["__all__"]:
        if callable(item := package[name]) and "._" in item.__module__:
            item.__module__ = package["__name__"]


def keep_old_modules(package: dict[str, Any]) -> None:
    """Lets `pickle` find classes by the private names that they once had."""
    for name in _MOVED:
        sys.modules[f"iwarp._endpoint.{name}"] = sys.modules[package["__name__"]]
