"""A connection's commands over time, in a bounded number of equal intervals, for the plots."""

from dataclasses import dataclass

from iwarp.capture import Command

MAX_BINS = 160
_NARROWEST = 1e-5  # seconds


def key(packet: int | None, id: int) -> str:
    """How the page knows a command. Several may share a packet."""
    return f"{packet}:{id}"


def _latency(command: Command) -> float:
    return command.latency or 0.0


def _dot(command: Command) -> dict[str, object]:
    name = f"{command.name} {command.id:#x}"
    return {"key": key(command.packet, command.id), "name": name, "latency": command.latency}


@dataclass(slots=True)
class _Bin:
    count: int
    failed: int
    octets: int
    latencies: float  # their sum
    slowest: Command
    failure: Command | None  # the first

    def take(self, other: "_Bin") -> None:
        self.count += other.count
        self.failed += other.failed
        self.octets += other.octets
        self.latencies += other.latencies
        self.slowest = max(self.slowest, other.slowest, key=_latency)
        self.failure = self.failure or other.failure

    def as_dict(self) -> dict[str, object]:
        return {
            "count": self.count,
            "failed": self.failed,
            "octets": self.octets,
            "mean": self.latencies / self.count,
            "slowest": _dot(self.slowest),
            "failure": self.failure and _dot(self.failure),
        }


class Series:
    """A command counts at the time of its response."""

    def __init__(self, start: float) -> None:
        self._start, self._width = start, _NARROWEST
        self._bins: dict[int, _Bin] = {}

    def add(self, command: Command) -> None:
        if (latency := command.latency) is None:
            return
        elapsed = max(0.0, command.time + latency - self._start)
        while elapsed >= MAX_BINS * self._width:
            self._widen()
        failure = command if command.failed else None
        alone = _Bin(1, int(command.failed), command.octets, latency, command, failure)
        self._put(int(elapsed / self._width), alone)

    def _put(self, index: int, bin: _Bin) -> None:
        if index in self._bins:
            self._bins[index].take(bin)
        else:
            self._bins[index] = bin

    def _widen(self) -> None:
        self._width *= 2
        narrow, self._bins = self._bins, {}
        for index, bin in sorted(narrow.items()):
            self._put(index // 2, bin)

    def as_dict(self) -> dict[str, object]:
        bins = [{"index": index} | bin.as_dict() for index, bin in sorted(self._bins.items())]
        return {"start": self._start, "width": self._width, "bins": bins}
