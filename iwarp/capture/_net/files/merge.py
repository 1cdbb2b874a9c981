"""The frames of one file, or of several in time order.

A ring may have hundreds of files, so each is opened once to learn when it begins, and is opened
again only when that time comes.
"""

import heapq
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from itertools import chain
from typing import IO

from iwarp.capture._net import clocks as _clocks
from iwarp.capture._net.files.capture import BOMB, EMPTY, CaptureFile, is_live, size_of
from iwarp.capture._net.links import Frame, Vantage
from iwarp.capture._records import Unreadable
from iwarp.capture._rules import Fault, Rule

MAX_OPEN = 128  # files whose times overlap
_LEAST_OFFSET = 0.01  # seconds between two clocks, below which times stay as they were captured

Input = str | os.PathLike[str] | IO[bytes]
Progress = Callable[[int, int | None], object]


def is_stream(source: Input) -> bool:
    """Whether it can be read only once, as a pipe or an open file can."""
    if not isinstance(source, str | os.PathLike):
        return True
    return os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source))


def opened(source: Input) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return open(source, "rb")
    except OSError as error:
        raise Unreadable(str(error.strerror).lower()) from error


def _seen_from(file: Vantage, frames: Iterator[Frame], offset: float) -> Iterator[Frame]:
    for link_type, data, length, time, interface in frames:
        yield link_type, data, length, time - offset, interface or file
    file.ended = True


class _Member:
    def __init__(self, source: Input, place: int) -> None:
        self.source = source
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        named = isinstance(name, str | os.PathLike)
        self.name = os.fsdecode(name) if name and named else f"file {place}"
        self.size: int | None = None
        self.live = False
        self.done = 0  # octets
        self.offset = 0.0  # the seconds by which its clock is ahead
        self.problem: str | None = None
        self.frames: Generator[Frame, None, None] | None = None  # while it is open


class Files:
    """With several sources, errors and findings name the one that they are about."""

    def __init__(self, sources: Sequence[Input], progress: Progress | None = None) -> None:
        self._members = [_Member(each, place) for place, each in enumerate(sources, 1)]
        self._several = len(sources) > 1
        self._progress = progress
        self._done = 0
        self._total: int | None = None
        self.start: float | None = None  # the time of the first frame

    @property
    def live(self) -> bool:
        return any(member.live for member in self._members)

    def faults(self) -> Iterator[Fault]:
        for member in self._members:
            if member.problem:
                rule = Rule.LIMIT if member.problem == BOMB else Rule.CUT_OFF
                text = f"the file {member.problem}; what it holds up to here has been read"
                if self._several:
                    text = f"{member.name} {member.problem}; what it does hold has been read"
                yield rule, text
            if member.offset:
                way = "ahead of" if member.offset > 0 else "behind"
                text = f"the clock of {member.name} is {abs(member.offset):.3f} s {way} that of"
                text += f" {self._members[0].name}, so its times are corrected"
                yield Rule.CLOCK_OFFSET, text

    def open(self, stack: ExitStack) -> Iterator[Frame]:
        """Looks at the start of every file, so that a wrong one is refused before the long work."""
        if not self._several:
            runs = stack.enter_context(closing(self._read_alone(self._members[0])))
            frames = chain.from_iterable(runs)
            if not (first := next(frames, None)):
                return frames
            self.start = first[3]
            return chain([first], frames)
        stack.callback(self._close)
        firsts = []
        progress, self._progress = self._progress, None
        self._align()
        for member in self._members:
            member.frames = self._read(member)
            if first := next(member.frames, None):
                firsts.append((first, member))
            if not is_stream(member.source):
                member.frames.close()
                member.frames = None
        sizes = [member.size for member in self._members]
        self._total = None if None in sizes else sum(filter(None, sizes))
        self._progress = progress
        # Of two files that begin together, a ring's earlier one has the shorter or lower name.
        firsts.sort(key=lambda pair: (pair[0][3], len(pair[1].name), pair[1].name))
        self.start = firsts[0][0][3] if firsts else None
        if len(firsts) == 1 and (rest := firsts[0][1].frames):
            return chain([firsts[0][0]], rest)
        return self._merge(firsts)

    def _align(self) -> None:
        """Two files may be of a link's two ends. To search a whole ring would take too long."""
        if len(self._members) == 2 and not any(is_stream(each.source) for each in self._members):
            offset = _clocks.offset(*(partial(self._read, each) for each in self._members))
            if offset and abs(offset) >= _LEAST_OFFSET:
                self._members[1].offset = offset

    def _close(self) -> None:
        for member in self._members:
            if member.frames:
                member.frames.close()

    def _capture(self, member: _Member, file: IO[bytes]) -> CaptureFile:
        def advance(count: int) -> None:
            self._done, member.done = self._done + count - member.done, count
            if self._progress:
                self._progress(self._done, self._total if self._several else member.size)

        member.size, member.live = size_of(file), is_live(file)
        return CaptureFile(file, advance)

    def _read_alone(self, member: _Member) -> Generator[Iterable[Frame], None, None]:
        with opened(member.source) as file:
            capture = self._capture(member, file)
            yield from capture.runs()
            member.problem = capture.problem

    def _read(self, member: _Member) -> Generator[Frame, None, None]:
        try:
            with opened(member.source) as file:
                capture = self._capture(member, file)
                if capture.is_empty:  # as a ring's newest file may be
                    member.problem = EMPTY
                    return
                yield from _seen_from(Vantage(), chain.from_iterable(capture.runs()), member.offset)
                member.problem = capture.problem
        except Unreadable as error:
            raise Unreadable(f"{member.name}: {error}") from error

    def _merge(self, firsts: list[tuple[Frame, _Member]]) -> Iterator[Frame]:
        # A frame of None is that of a file which has yet to be opened again.
        due = [
            (first[3], rank, first if member.frames else None, member)
            for rank, (first, member) in enumerate(firsts)
        ]
        reopened: set[_Member] = set()
        while due:
            _, rank, frame, member = heapq.heappop(due)
            if frame:
                yield frame
            if not member.frames:
                member.frames = self._read(member)
                reopened.add(member)
                if len(reopened) > MAX_OPEN:
                    text = f"more than {MAX_OPEN} of the files cover the same moment"
                    raise Unreadable(f"{text}; join them with: mergecap -w OUT.pcapng FILE...")
            until = due[0][:2] if due else None
            for frame in member.frames:
                if until and (frame[3], rank) > until:
                    heapq.heappush(due, (frame[3], rank, frame, member))
                    break
                yield frame
            else:
                reopened.discard(member)
