"""Where the library that is preloaded into programs is to be found."""

from importlib.util import find_spec


def library_path() -> str:
    spec = find_spec("iwarp._device.preload")
    if not (spec and spec.origin):
        raise ValueError(
            "this installation lacks the library that `iwarp run` preloads, which needs 64-bit"
            " Linux: install a C compiler and libc's headers, and then install iwarp again"
        )
    return spec.origin
