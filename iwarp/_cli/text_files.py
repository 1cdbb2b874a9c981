"""Reads the text files that users give to the commands."""

import webencodings

import iwarp._sockets as sockets


def read_text(path: str, *, max_mib: int) -> str:
    """Reads UTF-8, or the UTF-16 that PowerShell saves. A stray octet becomes U+FFFD."""
    try:
        with open(path, "rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {sockets.reason(error)}") from None
    if len(data) > max_mib << 20:
        raise ValueError(f"cannot read {path}: it is larger than {max_mib} MiB")
    text: str = webencodings.decode(data, "utf-8")[0]
    return text
