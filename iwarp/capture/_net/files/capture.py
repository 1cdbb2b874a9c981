"""The frames of one file, whatever its compression and format."""

import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, TypeVar

from iwarp._pcap_format import PCAPNG_MAGIC
from iwarp.capture._net.files import compression as _compression
from iwarp.capture._net.files import foreign as _foreign
from iwarp.capture._net.files import netmon as _netmon
from iwarp.capture._net.files import pcap as _pcap
from iwarp.capture._net.files import pcapng as _pcapng
from iwarp.capture._net.files.source import Damaged, Source
from iwarp.capture._net.links import Frame
from iwarp.capture._records import Unreadable

T = TypeVar("T")

# Deflate tops out at about 1,030 to 1, which no real traffic comes near. Reading a packet takes as
# long as unpacking a thousand octets, so it counts as that many more.
MAX_EXPANSION, FREE_EXPANSION, _PACKET_COST = 1000, 256 << 20, 1000

BOMB = "expands further than any real capture does (to read it all, unpack it first)"
EMPTY = "is empty"
_BUFFER = 120 * 1024  # malloc would map anything much larger afresh for each read


class CaptureFile:
    """`problem` says afterwards why the frames ended early, if they did.

    `progress` is called before each read, with the octets of `file` that have been read.
    """

    def __init__(self, file: IO[bytes], progress: Callable[[int], object]) -> None:
        self._file, self._progress = file, progress
        self._packets = 0  # of a compressed file
        self._blocks: _pcapng.Reader | None = None
        self.problem: str | None = None
        # `read` would wait on a pipe until the whole buffer was full.
        self._packed = self._source = Source(getattr(file, "read1", file.read), progress)
        if unpack := _compression.unpacker(self._packed):
            self._source = Source(unpack, self._check_expansion)

    @property
    def is_empty(self) -> bool:
        return not (self._source.peek(1) or self._source.problem or self._packed.problem)

    @property
    def _allowance(self) -> int:
        return max(FREE_EXPANSION, MAX_EXPANSION * self._packed.count)

    def _check_expansion(self, unpacked: int) -> None:
        records = self._packets + (self._blocks.others if self._blocks else 0)
        if unpacked + records * _PACKET_COST > self._allowance:
            self._source.problem = BOMB

    def runs(self) -> Iterator[Iterable[Frame]]:
        """The frames, many at a time, since passing each through a generator is slow."""
        if self._source is not self._packed:
            yield self._until_damage(self._counted)
        elif self._source.peek(4) in _pcap.MAGICS:
            yield from self._until_damage(lambda: _pcap.runs(self._source.read))
        else:
            yield self._until_damage(self._in_format)

    def _until_damage(self, read: Callable[[], Iterator[T]]) -> Iterator[T]:
        try:
            yield from read()
        except Damaged as damage:
            self.problem = str(damage)
        self.problem = self._packed.problem or self._source.problem or self.problem

    def _counted(self) -> Iterator[Frame]:
        for frame in self._in_format():
            self._packets += 1
            yield frame

    def _in_format(self) -> Iterator[Frame]:
        source = self._source
        magic = source.peek(4)
        if magic in _pcap.MAGICS:
            return chain.from_iterable(_pcap.runs(source.read))
        if magic == PCAPNG_MAGIC:
            self._blocks = _pcapng.Reader(io.BufferedReader(source, _BUFFER).read)
            return self._blocks.frames()
        if magic == _netmon.MAGIC:
            return self._netmon()
        head = source.peek(_foreign.HEAD)
        if (problem := self._packed.problem or source.problem) or not head:
            raise Unreadable(f"the file {problem or EMPTY}")
        raise Unreadable(f"not a pcap or pcapng capture: {_foreign.describe(head)}")

    def _netmon(self) -> Iterator[Frame]:
        if self._source is self._packed and not is_live(self._file):
            base = self._file.tell() - self._source.count
            yield from _netmon.frames(self._file, base, self._progress)
            return
        import tempfile

        with tempfile.TemporaryFile() as copy:
            try:
                while copy.tell() < _netmon.MAX_SIZE and (data := self._source.read(_BUFFER)):
                    copy.write(data)
                copy.flush()
            except OSError as error:
                raise Unreadable(f"cannot make a temporary copy of it ({error})") from None
            yield from _netmon.frames(copy, 0, self._check_packets)

    def _check_packets(self, _: int) -> None:
        """The copy is whole before its packets are counted, so they have a check of their own."""
        if self._packets * _PACKET_COST > self._allowance:
            raise Damaged(BOMB)


def size_of(file: IO[bytes]) -> int | None:
    """None unless it is a regular file."""
    try:
        status = os.fstat(file.fileno())
    except (OSError, AttributeError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def is_live(file: IO[bytes]) -> bool:
    """Whether it may be a pipe, whose packets should be explained as soon as they come."""
    return size_of(file) is None and not isinstance(file, io.BytesIO)
