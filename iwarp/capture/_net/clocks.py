"""How far apart the clocks of two captures of one link are, from packets that both of them hold.

Captures at two ends never start and stop together. Unless their clocks agree, the connection
would seem to jump ahead where one begins, and to stand still where one ends.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice

from iwarp.capture._net.esp import Decryptor
from iwarp.capture._net.links import Frame
from iwarp.capture._net.packets import Unwrapper
from iwarp.capture._tcp.extent import reverse

MAX_OFFSET = 300.0  # seconds
_SAMPLE = 1000  # segments at the start of a file, which are looked for in the other
_ENOUGH = 3  # different ones in each direction, which keep-alives cannot supply
_CLOSE = 0.05  # seconds by which their delays may differ

Reader = Callable[[], Generator[Frame, None, None]]
_Mark = tuple[bytes, int, int]  # a key, a sequence number and an acknowledgment


def offset(one: Reader, other: Reader) -> float | None:
    """The seconds by which the other's clock is ahead, if they have a connection in common."""
    if (found := _lead(one, other)) is not None:
        return found
    found = _lead(other, one)
    return None if found is None else -found


def _lead(sampled: Reader, searched: Reader) -> float | None:
    sample: dict[_Mark, float] = {}
    with closing(sampled()) as frames:
        for mark, time in islice(_marks(frames), _SAMPLE):
            sample.setdefault(mark, time)
    if not sample:
        return None
    latest = max(sample.values()) + MAX_OFFSET
    delays = defaultdict[bytes, list[float]](list)
    with closing(searched()) as frames:
        for mark, time in _marks(frames):
            if time > latest:
                break
            if mark in sample and abs(delay := time - sample.pop(mark)) <= MAX_OFFSET:
                delays[mark[0]].append(delay)
                out, back = (_steady(delays[key]) for key in (mark[0], reverse(mark[0])))
                if out is not None and back is not None:
                    return (out + back) / 2  # the link's own delay counts once each way
    return None


def _steady(delays: list[float]) -> float | None:
    last = sorted(delays[-_ENOUGH:])
    return last[_ENOUGH // 2] if len(last) == _ENOUGH and last[-1] - last[0] < _CLOSE else None


def _marks(frames: Iterator[Frame]) -> Iterator[tuple[_Mark, float]]:
    """They leave out the length, since offloads cut the stream differently at each end."""
    unwrap = Unwrapper(Decryptor(())).segment
    for link_type, data, length, time, _ in frames:
        if segment := unwrap(link_type, data, length):
            yield segment[:3], time
