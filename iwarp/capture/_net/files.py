"""Frames from pcap and pcapng files, gzipped or not.

scapy's raw readers take the file's headers, its interfaces and the rarer blocks. The packet
records themselves are unpacked here: scapy spends as long on one as all the rest of the analyser
does, cuts it to 65,535 octets, and takes a file that is cut off for one that has ended.
"""

import gzip
import io
import os
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from scapy.error import Scapy_Exception
from scapy.utils import RawPcapNgReader, RawPcapReader

from iwarp.capture._net.packets import LINK_TYPES, Frame, unknown_link_type
from iwarp.capture._records import Unreadable

MAX_BLOCK = 16 << 20
MAX_INTERFACES = 1 << 16
# Deflate tops out at about 1,030 to 1, which no real traffic comes near. Reading a packet takes as
# long as unpacking a thousand octets, so it counts as that many more.
MAX_EXPANSION, FREE_EXPANSION, _PACKET_COST = 1000, 256 << 20, 1000

_BUFFER = 256 * 1024
_GZIP, _PCAPNG = b"\x1f\x8b", b"\n\r\r\n"
_PCAP = b"\xa1\xb2\xc3\xd4", b"\xd4\xc3\xb2\xa1", b"\xa1\xb2\x3c\x4d", b"\x4d\x3c\xb2\xa1"
_RECORD_HEADER = 16
_ENHANCED_PACKET, _ENHANCED_SIZE, _SMALLEST_BLOCK = 6, 32, 12
_BLOCK = {order: struct.Struct(f"{order}3I").unpack for order in "<>"}
_ENHANCED = {order: struct.Struct(f"{order}4I").unpack_from for order in "<>"}
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; unpack it first",
    b"\xfd7zX": "it is compressed with xz; unpack it first",
    b"\x04\x22\x4d\x18": "it is compressed with lz4; unpack it first",
    b"BZh": "it is compressed with bzip2; unpack it first",
    b"PK\x03\x04": "it is a zip archive; unpack it first",
    b"GMBU": "it is a Network Monitor file, which editcap can convert",
    b"snoo": "it is a snoop file, which editcap can convert",
    b"\xff\xfe": "it is UTF-16 text, which is what PowerShell's > makes of a capture",
}
_CUT = "is cut off"
BOMB = "expands further than any real capture does (to read it all, unpack it first)"


class _Damaged(Exception):
    """Not an OSError, which scapy would swallow."""


class _Source(io.RawIOBase):
    """Counts what is read. An error ends the data, so that what came before it is not lost."""

    def __init__(
        self, file: IO[bytes] | gzip.GzipFile, on_read: Callable[[int], object] | None = None
    ) -> None:
        # `read` would wait on a pipe until the whole buffer was full.
        self._read: Callable[[int], bytes] = getattr(file, "read1", file.read)
        self._on_read = on_read
        self._ahead = b""
        self.count = 0
        self.problem: str | None = None

    def readable(self) -> bool:
        return True

    def magic(self) -> bytes:
        while len(self._ahead) < 4 and (more := self._take(4 - len(self._ahead))):
            self._ahead += more
        return self._ahead

    def readinto(self, buffer: Any) -> int:
        if self._on_read:
            self._on_read(self.count)
        data, self._ahead = self._ahead or self._take(len(buffer)), b""
        buffer[: len(data)] = data
        return len(data)

    def _take(self, size: int) -> bytes:
        try:
            data = b"" if self.problem else self._read(size)
        except EOFError:
            data, self.problem = b"", _CUT
        except (OSError, zlib.error) as error:
            data, self.problem = b"", f"cannot be read ({error})"
        self.count += len(data)
        return data


class _Blocks:
    """What scapy's pcapng reader reads from."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.ahead = b""  # taken from the stream already

    def read(self, size: int) -> bytes:
        if size > MAX_BLOCK:
            raise _Damaged(f"is damaged (a block claims {size} octets)")
        data, self.ahead = self.ahead[:size], self.ahead[size:]
        data += self.stream.read(size - len(data))
        if len(data) < size:
            raise _Damaged(_CUT)
        return data


class _PcapNgReader(RawPcapNgReader):
    def _read_block_shb(self) -> None:
        self.interfaces.clear()  # each section numbers its own, which scapy overlooks
        super()._read_block_shb()

    def _read_block_idb(self, block: bytes, size: int) -> None:
        if len(self.interfaces) >= MAX_INTERFACES:
            raise _Damaged(f"is damaged (it has over {MAX_INTERFACES} interfaces)")
        super()._read_block_idb(block, size)
        link_type, snap, options = self.interfaces.pop()
        # 0 is no limit, but scapy would cut each Simple Packet Block to it.
        self.interfaces.append((link_type, snap or MAX_BLOCK, {"tsresol": options["tsresol"]}))

    def _read_block_dsb(self, block: bytes, size: int) -> None:
        """scapy would put these TLS secrets into its global settings."""

    def _read_block_pib(self, block: bytes, size: int) -> None:
        """scapy would keep every one of these descriptions of processes."""

    def interface(self, number: int) -> tuple[int, int, dict[str, Any]]:
        if number >= len(self.interfaces):
            raise _Damaged(f"is damaged (a packet names interface {number}, which is not there)")
        return self.interfaces[number]


class CaptureFile:
    """`problem` says afterwards why the frames ended early, if they did."""

    def __init__(self, file: IO[bytes], progress: Callable[[int, int | None], object] | None):
        size = _size(file)
        self.live = size is None and not isinstance(file, io.BytesIO)
        self.problem: str | None = None
        self._records = 0  # packets and other blocks
        outer = self._source = _Source(file, lambda count: progress and progress(count, size))
        if outer.magic().startswith(_GZIP):
            unpacked = gzip.GzipFile(fileobj=io.BufferedReader(outer))
            self._source = _Source(unpacked, lambda count: self._check_expansion(outer, count))

    def _check_expansion(self, packed: _Source, unpacked: int) -> None:
        cost = unpacked + self._records * _PACKET_COST
        if cost > max(FREE_EXPANSION, MAX_EXPANSION * packed.count):
            self._source.problem = BOMB

    def frames(self) -> Iterator[Frame]:
        magic = self._source.magic()
        stream = io.BufferedReader(self._source, _BUFFER)
        if magic in _PCAP:
            return self._pcap(_open(RawPcapReader, stream), stream.read)
        if magic == _PCAPNG:
            blocks = _Blocks(stream)
            return self._pcapng(_open(_PcapNgReader, blocks), blocks)
        if self._source.problem or not magic:
            raise Unreadable(f"the file {self._source.problem or 'is empty'}")
        known = (why for start, why in _OTHER_FORMATS.items() if magic.startswith(start))
        why = next(known, f"it begins with {magic!r}")
        raise Unreadable(f"not a pcap or pcapng capture: {why}")

    def _pcap(self, reader: Any, read: Callable[[int], bytes]) -> Iterator[Frame]:
        link_type = reader.linktype & 0xFFFF  # the bits above tell of an FCS
        if link_type not in LINK_TYPES:
            raise Unreadable(unknown_link_type(link_type))
        per_second = 10**9 if reader.nano else 10**6
        unpack = struct.Struct(f"{reader.endian}4I").unpack
        while len(header := read(_RECORD_HEADER)) == _RECORD_HEADER:
            seconds, ticks, captured, length = unpack(header)
            if captured > MAX_BLOCK or not (length or captured):
                self.problem = f"is damaged (a packet claims {captured} octets)"
                return
            data = read(captured)
            self._records += 1
            yield link_type, data, length, seconds + ticks / per_second
            if len(data) < captured:
                break
        self.problem = self._source.problem or (_CUT if header else None)

    def _pcapng(self, reader: Any, blocks: _Blocks) -> Iterator[Frame]:
        read, time = blocks.stream.read, 0.0
        try:
            while head := read(_SMALLEST_BLOCK):
                self._records += 1
                kind, size, interface = _BLOCK[reader.endian](head.ljust(_SMALLEST_BLOCK))
                if kind == _ENHANCED_PACKET and _ENHANCED_SIZE <= size <= MAX_BLOCK:
                    if len(body := read(size - _SMALLEST_BLOCK)) < size - _SMALLEST_BLOCK:
                        raise _Damaged(_CUT)
                    high, low, captured, length = _ENHANCED[reader.endian](body)
                    if body[-4:] != head[4:8] or captured > size - _ENHANCED_SIZE:
                        raise _Damaged("is damaged (a block's lengths disagree)")
                    link_type, _, options = reader.interface(interface)
                    data, resolution = body[16 : 16 + captured], options["tsresol"]
                else:
                    blocks.ahead = head
                    if not (found := reader._read_block(MAX_BLOCK)):
                        continue
                    data, (link_type, resolution, high, low, length, *_) = found
                if high is not None:  # a Simple Packet Block has no time
                    time = (high << 32 | low) / resolution
                yield link_type, data, length, time
        except (EOFError, Scapy_Exception):
            self.problem = "is damaged"
        except _Damaged as damage:
            self.problem = str(damage)
        self.problem = self._source.problem or self.problem


def _open(kind: type[RawPcapReader], stream: Any) -> RawPcapReader:
    reader = object.__new__(kind)  # the metaclass would sniff the format again, and seek
    try:
        kind.__init__(reader, "capture", stream, stream.read(4))
    except (Scapy_Exception, _Damaged):
        raise Unreadable("the capture's own header is cut off or damaged") from None
    return reader


def _size(file: IO[bytes]) -> int | None:
    try:
        status = os.fstat(file.fileno())
    except (OSError, AttributeError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
