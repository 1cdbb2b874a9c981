"""Connections in a capture that sees traffic in several places: files, interfaces, VLANs, tunnels.

Equal addresses and ports in two places may be one connection, captured at both ends or on both
sides of a router, or may be two tenants' connections. The place cannot decide that, since even the
two directions of one connection may have different tags. The sequence numbers do.

Each octet is taken from the place that shows it first. The same octet in another place is a copy,
however much later its clock is, and only a repeat in that first place is a retransmission.
"""

from collections import OrderedDict
from itertools import count

from iwarp.capture._net.links import Vantage
from iwarp.capture._tcp.extent import reverse
from iwarp.capture._tcp.header import ACK, FIN, NEAR, RST, SYN, distance

# The key (addresses, ports, and a number if that is not the first connection to have them),
# sequence and acknowledgment numbers, flags, window, payload, and the octets that the capture cut.
Segment = tuple[bytes, int, int, int, int, bytes, int]

MAX_VIEWS = 32768  # of one direction in one place
MAX_NAMESAKES = 256  # connections with the same addresses and ports
_MAX_HOLES = 16
_LONG_AGO = -1 << 62


class _Direction:
    """What has been passed on of it. A position is a sequence number that does not wrap."""

    __slots__ = "ack", "holes", "isn", "key", "leader", "network", "peer", "reset", "start", "stop"
    peer: "_Direction"

    def __init__(self, key: bytes) -> None:
        self.key = key
        self.network: bytes | None = None  # where it was first seen, once it has been
        self.isn: int | None = None
        self.ack: int | None = None  # the highest
        self.start = self.stop = 0
        self.holes: list[tuple[int, int]] = []
        self.reset = False
        self.leader: _View | None = None  # the last to show something new

    @property
    def has_lost_its_leader(self) -> bool:
        return bool(self.leader and self.leader.vantage and self.leader.vantage.ended)

    def begin(self, network: bytes, seq: int) -> None:
        self.network, self.start, self.stop = network, seq, seq
        self.holes.append((_LONG_AGO, seq))

    def remoteness(self, seq: int) -> int:
        """How far a sequence number lies outside what is known of this direction."""
        if self.network is None:
            return NEAR if self.peer.ack is None else abs(distance(seq, self.peer.ack))
        ahead = distance(seq, self.stop)
        return max(ahead, self.start - self.stop - ahead, 0)

    def cover(self, start: int, stop: int) -> bool:
        """Returns whether any of those positions is new."""
        is_new = False
        if start < self.stop:
            for low, high in [each for each in self.holes if each[0] < stop and start < each[1]]:
                at, rest = self.holes.index((low, high)), ((low, start), (stop, high))
                self.holes[at : at + 1] = [each for each in rest if each[0] < each[1]]
                is_new = True
        elif start > self.stop:
            self.holes.append((self.stop, start))
        if len(self.holes) > _MAX_HOLES:  # a copy may then pass, but nothing is lost
            self.holes[:2] = [(self.holes[0][0], self.holes[1][1])]
        if stop > self.stop:
            self.stop, is_new = stop, True
        return is_new


class _View:
    """One direction, as one place shows it."""

    __slots__ = "behind", "direction", "position", "vantage"

    def __init__(self, direction: _Direction, vantage: Vantage | None, position: int) -> None:
        self.direction, self.vantage, self.position = direction, vantage, position
        self.behind = False  # it has shown a copy


class Paths:
    def __init__(self) -> None:
        self._views = OrderedDict[tuple[bytes, Vantage | None, bytes], _View]()  # idle ones first
        self._directions = OrderedDict[bytes, list[_Direction]]()  # the latest first in each list
        self._size = 0  # of all those lists
        self._numbers = count(1)

    def take(self, segment: Segment, vantage: Vantage | None, network: bytes) -> Segment | None:
        """None for a copy. `network` is whatever the tags and tunnels around the segment name."""
        key, seq, ack, flags, _, payload, missing = segment
        where = key, vantage, network
        view = self._views.get(where)
        if not view or (flags & SYN and seq != view.direction.isn):
            direction = self._find(segment, network, view)
            view = self._views[where] = _View(direction, vantage, direction.stop)
            if flags & SYN and direction.isn is not None:
                view.position = direction.start
            if len(self._views) > MAX_VIEWS:
                self._views.popitem(last=False)
        self._views.move_to_end(where)
        direction = view.direction
        start = view.position = view.position + distance(seq, view.position)
        stop = start + len(payload) + missing + (1 if flags & (SYN | FIN) else 0)
        is_new = stop > start and direction.cover(start, stop)
        if flags & SYN:
            direction.isn = seq
        if flags & ACK and (direction.ack is None or distance(ack, direction.ack) > 0):
            direction.ack, is_new = ack, True
        if flags & RST and not direction.reset:
            direction.reset = is_new = True
        if is_new or view is direction.leader or _goes_on(view, stop, flags):
            direction.leader = view
            return segment if direction.key == key else (direction.key, *segment[1:])
        view.behind = True
        return None

    def _find(self, segment: Segment, network: bytes, old: _View | None) -> _Direction:
        key, seq, ack, flags, _, _, _ = segment

        def remoteness(each: _Direction) -> int:
            if flags & SYN and each.isn is not None:
                return 0 if each.isn == seq else NEAR
            if flags & ACK and each.network is None:
                return each.peer.remoteness(ack)
            return each.remoteness(seq)

        known = self._directions.get(key, [])
        found = min(known, key=remoteness, default=None)
        if not found or remoteness(found) >= NEAR:
            here = (each for each in known if network in (each.network, each.peer.network))
            found = old.direction if old else next(here, None)
            if not found:
                found = self._add(key, self._number() if known else b"")
            elif flags & SYN and found.network is not None:
                # The ports are used again, unless this is the other end's own recording, whose
                # sequence numbers are made up.
                again = old or found.has_lost_its_leader
                found = self._add(key, found.key[len(key) :] if again else self._number())
        if found.network is None:
            found.begin(network, seq)
        return found

    def _number(self) -> bytes:
        return next(self._numbers).to_bytes(8)

    def _add(self, key: bytes, number: bytes) -> _Direction:
        out, back = _Direction(key + number), _Direction(reverse(key) + number)
        out.peer, back.peer = back, out
        for name, direction in (reverse(key), back), (key, out):
            earlier = self._directions.pop(name, [])
            self._directions[name] = [direction, *earlier[: MAX_NAMESAKES - 1]]
            self._size += 1 if len(earlier) < MAX_NAMESAKES else 0
        while self._size > MAX_VIEWS:
            self._size -= len(self._directions.popitem(last=False)[1])
        return out


def _goes_on(view: _View, stop: int, flags: int) -> bool:
    """Whether it takes over from a file that has ended, as the next file of a ring does."""
    direction = view.direction
    if view.behind or flags & SYN or not direction.has_lost_its_leader:
        return False
    acknowledged = direction.peer.ack
    return stop == direction.stop or acknowledged is None or distance(stop, acknowledged) > 0
