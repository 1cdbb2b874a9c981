"""Chooses between the C extension and its Python twin, once, at import."""

import importlib
import os
import sys
import warnings
from typing import TYPE_CHECKING


def _choose(wanted: str) -> str:
    if wanted == "python":
        return wanted
    try:
        # A `from` import here would blame its failure on a circular import.
        _native = importlib.import_module("iwarp.accel._native")
    except ImportError as error:
        warnings.warn(
            f"iwarp's C extension did not load ({error}), so its far slower Python twin is in use."
            " Reinstall with a C compiler, or set IWARP_ACCEL=python to accept that.",
            RuntimeWarning,
            stacklevel=2,
        )
        return "python"
    names = [f"c-{kernel}" for kernel in _native.kernels()]
    if wanted not in ("", "c", *names):
        choices = ", ".join([*names, "python"])
        message = f"IWARP_ACCEL={wanted!r} is ignored: the backends here are {choices}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    name = wanted if wanted in names else names[0]
    _native.use(name.removeprefix("c-"))
    return name


BACKEND = _choose(os.environ.get("IWARP_ACCEL", "").strip().lower())

if TYPE_CHECKING or BACKEND != "python":
    import iwarp.accel._native as native
else:
    import iwarp.accel._python as native

HAS_ENGINE = sys.platform == "linux" and hasattr(native, "Engine")
crc32c, frame, scan = native.crc32c, native.frame, native.scan
place, gather = native.place, native.gather

__all__ = ["BACKEND", "HAS_ENGINE", "crc32c", "frame", "gather", "native", "place", "scan"]
