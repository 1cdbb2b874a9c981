"""CRC32c, and the framing loops that run once for each octet.

`BACKEND` names the code in use: "c-avx2", "c-sse42", "c-armv8", "c-tables", or "python" for the
pure-Python twin. The environment variable `IWARP_ACCEL` chooses one by that name.
"""

from iwarp.accel._backend import BACKEND, crc32c

__all__ = ["BACKEND", "crc32c"]
