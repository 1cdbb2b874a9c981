"""gzip, xz, bzip2, zstd and lz4. Each library is imported when a file needs it.

The libraries' own file classes are not used, except gzip's. Those of xz and bzip2 stop without a
word at padding or at a damaged second stream, and zstd's takes a cut-off file for a whole one.
"""

import io
from collections.abc import Callable
from typing import Any, Protocol

from iwarp.capture._net.files.source import Damaged, Read, Source

MAX_WINDOW = 128 << 20  # what xz and zstd may remember; xz -9 needs half of it

_GZIP = b"\x1f\x8b"
_SKIPPABLE = b"\x2a\x4d\x18"  # ends the magic of a frame that zstd and lz4 skip (RFC 8878 3.1.2)
_PIECE = 16 * 1024


class _Decompressor(Protocol):
    """Unpacks one stream, as the standard library's decompressors do."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes | None: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


_Codec = tuple[_Decompressor, type[Exception]]  # and what it raises for bad data


def _xz() -> _Codec:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, MAX_WINDOW + (1 << 20)), lzma.LZMAError


def _bzip2() -> _Codec:
    import bz2

    return bz2.BZ2Decompressor(), OSError


def _lz4() -> _Codec:
    import lz4.frame

    return lz4.frame.LZ4FrameDecompressor(), RuntimeError


def _zstd() -> _Codec:
    import zstandard

    frame = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW).decompressobj()
    return _Zstd(frame), zstandard.ZstdError


class _Zstd:
    """zstandard cannot limit its output, so it is fed 512 octets at a time: 16 MiB at most."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._input, self._output = io.BytesIO(), io.BytesIO()
        self.eof, self.needs_input = False, True

    @property
    def unused_data(self) -> bytes:
        return bytes(self._frame.unused_data) + self._input.read()

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if data:
            self._input = io.BytesIO(data)
        while not (found := self._output.read(max_length)):
            if self._frame.eof or not (piece := self._input.read(512)):
                break
            self._output = io.BytesIO(self._frame.decompress(piece))
        self.eof, self.needs_input = self._frame.eof and not found, not found
        return found


_CODECS: dict[bytes, Callable[[], _Codec]] = {
    b"\xfd7zX": _xz,
    b"BZh": _bzip2,
    b"\x04\x22\x4d\x18": _lz4,
    b"\x28\xb5\x2f\xfd": _zstd,
}


def _is_skippable(magic: bytes) -> bool:
    return magic[1:] == _SKIPPABLE and magic[0] >> 4 == 5


class _Streams:
    """One compressed stream after another, as `cat` and the parallel compressors leave them."""

    def __init__(self, packed: Source) -> None:
        self._packed = packed
        self._codec: _Codec | None = None

    def read(self, size: int) -> bytes:
        while codec := self._codec or self._next():
            decompressor, refusal = self._codec = codec
            starved = decompressor.needs_input
            data = self._packed.read(_PIECE) if starved else b""
            try:
                found = decompressor.decompress(data, size)
            except refusal as error:
                raise Damaged(error) from None
            if decompressor.eof:
                self._packed.unread(decompressor.unused_data or b"")
                self._codec = None
            elif starved and not (data or found):
                raise EOFError
            if found:
                return found
        return b""

    def _next(self) -> _Codec | None:
        packed = self._packed
        while magic := packed.peek(4):
            for start, codec in _CODECS.items():
                if magic.startswith(start):
                    return codec()
            if _is_skippable(magic):
                self._skip(8 + int.from_bytes(packed.peek(8)[4:], "little"))
            elif not magic[0]:  # padding
                packed.unread(packed.read(_PIECE).lstrip(b"\0"))
            elif len(magic) < 4:
                raise EOFError
            else:
                raise Damaged(f"its compressed data is followed by {magic!r}")
        return None

    def _skip(self, size: int) -> None:
        while size:
            if not (data := self._packed.read(min(size, _PIECE))):
                raise EOFError
            size -= len(data)


def _gzip(packed: Source) -> Read:
    import gzip
    import zlib

    file = gzip.GzipFile(fileobj=io.BufferedReader(packed))

    def read(size: int) -> bytes:
        try:
            return file.read1(size)
        except zlib.error as error:
            raise Damaged(error) from None

    return read


def unpacker(packed: Source) -> Read | None:
    """What reads the file's true contents, if it is compressed."""
    magic = packed.peek(4)
    if magic.startswith(_GZIP):
        return _gzip(packed)
    if magic.startswith(tuple(_CODECS)) or _is_skippable(magic):
        return _Streams(packed).read
    return None
