"""A connection's commands over time, in a bounded number of equal intervals, for the plots."""

from dataclasses import astuple, dataclass

from iwarp.capture import Command

MAX_BINS = 160
_NARROWEST = 1e-5  # seconds


@dataclass(slots=True)
class _Bin:
    count: int = 0
    failed: int = 0
    octets: int = 0
    latencies: float = 0.0  # their sum
    worst: float = -1.0
    packet: int = 0  # of the worst

    def add(self, failed: int, octets: int, latencies: float, worst: float, packet: int) -> None:
        self.failed += failed
        self.octets += octets
        self.latencies += latencies
        if worst > self.worst:
            self.worst, self.packet = worst, packet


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
        index = int(elapsed / self._width)
        bin = self._bins.get(index) or self._bins.setdefault(index, _Bin())
        bin.count += 1
        bin.add(command.failed, command.octets, latency, latency, command.packet)

    def _widen(self) -> None:
        self._width *= 2
        narrow, self._bins = self._bins, {}
        for index, old in narrow.items():
            bin = self._bins.setdefault(index // 2, _Bin())
            bin.count += old.count
            bin.add(old.failed, old.octets, old.latencies, old.worst, old.packet)

    def as_dict(self) -> dict[str, object]:
        bins = [[index, *astuple(bin)] for index, bin in sorted(self._bins.items())]
        return {"start": self._start, "width": self._width, "bins": bins}
