"""CRC32c as called from Python: ours, and its peers'."""

import ctypes
import timeit
from collections.abc import Callable

import crc32c
import crcmod.predefined
import google_crc32c

import iwarp
from benchmarks.harness import payload


def _isal() -> Callable[[bytes], int]:
    iscsi = ctypes.CDLL("libisal.so.2").crc32_iscsi
    iscsi.argtypes, iscsi.restype = (
        [ctypes.c_char_p, ctypes.c_int, ctypes.c_uint32],
        ctypes.c_uint32,
    )
    return lambda data: int(iscsi(data, len(data), 0xFFFFFFFF)) ^ 0xFFFFFFFF


_MAKERS: dict[str, Callable[[], Callable[[bytes], int]]] = {
    "iwarp": lambda: iwarp.accel.crc32c,
    "ISA-L": _isal,
    "crc32c": lambda: crc32c.crc32c,
    "google-crc32c": lambda: google_crc32c.value,
    "crcmod": lambda: crcmod.predefined.mkCrcFun("crc-32c"),
}
PEERS = [name for name in _MAKERS if name != "iwarp"]


def rate(name: str, size: int) -> float:
    """Octets a second."""
    function, data = _MAKERS[name](), payload(size)
    if function(data) != _MAKERS["crcmod"]()(data):
        raise AssertionError(f"{name} and crcmod disagree")
    number = max(200, 2_000_000 // max(size, 100))
    timer = timeit.Timer("function(data)", globals={"function": function, "data": data})
    return size * number / min(timer.repeat(5, number))
