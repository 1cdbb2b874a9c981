"""The few calls that Python lacks. The preloaded library has them too."""

import ctypes

from iwarp._device.library import library_path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_library = ctypes.PyDLL(library_path())
_read = _library.iwarp_read_process
_read.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_read.restype = ctypes.c_ssize_t

barrier = _library.iwarp_barrier


def read_process(pid: int, address: int, buffer: bytearray) -> bool:
    start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    return bool(_read(pid, address, start, len(buffer)) == len(buffer))


def keep_freed_memory() -> None:
    """Or each copy of a message would have to fault its pages in anew."""
    _library.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _library.mallopt(_M_TRIM_THRESHOLD, 16 << 20)
