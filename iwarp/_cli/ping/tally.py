"""What became of many connections: their set-up times, and their failures by cause."""

import re
import threading
from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from typing import Literal

import iwarp
from iwarp._cli.output import Output

Stage = Literal["set-up", "round", "close"]

_MOST_CAUSES = 100  # a peer can word each rejection differently
_SHARES = {"min": 0, "median": 0.5, "p99": 0.99, "max": 1}


class Tally:
    """Any thread may add to it. Its size is bounded, however long the run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._times: Counter[float] = Counter()  # in milliseconds, to three digits
        self._failures: Counter[tuple[Stage, str]] = Counter()
        self._rounds = self._fell_back = 0

    @property
    def has_outcome(self) -> bool:
        """Whether any round has been verified, or anything has failed."""
        return bool(self._rounds or self._failures)

    def add_set_up(self, seconds: float, negotiated: iwarp.Negotiated) -> None:
        with self._lock:
            self._times[float(f"{seconds * 1000:.3g}")] += 1
            self._fell_back += negotiated.fell_back

    def add_round(self) -> None:
        with self._lock:
            self._rounds += 1

    def add_failure(self, stage: Stage, error: BaseException) -> None:
        cause = re.sub(r"0x[0-9a-f]+", "0x...", str(error))  # each connection has its own STags
        with self._lock:
            if len(self._failures) >= _MOST_CAUSES and (stage, cause) not in self._failures:
                cause = "other causes"
            self._failures[stage, cause] += 1

    def report(self, output: Output, size: int) -> tuple[int, int]:
        """Returns how many connections failed, and how many were tried."""
        with self._lock:
            times, failures = self._times.copy(), self._failures.copy()
            rounds, fell_back = self._rounds, self._fell_back
        unmade = sum(count for (stage, _), count in failures.items() if stage == "set-up")
        tried, failed = times.total() + unmade, failures.total()
        for (stage, cause), count in failures.most_common():
            text = f"{count} failed in {'a round' if stage == 'round' else f'the {stage}'}: {cause}"
            output.say(text, "failure", stage=stage, cause=cause, count=count)
        if fell_back:
            output.say(f"{fell_back} fell back to MPA revision 1")
        set_up = _percentiles(times) if times else None
        if set_up:
            figures = ", ".join(f"{name} {time:g}" for name, time in set_up.items())
            output.say(f"set-up in ms: {figures}")
        output.say(
            f"{tried} connections, {times.total()} set up, {failed} failed;"
            f" {rounds} rounds of {size} octets verified",
            "result",
            connections=tried,
            established=times.total(),
            failed=failed,
            fell_back=fell_back,
            set_up_ms=set_up,
            rounds=rounds,
            size=size,
        )
        return failed, tried


def _percentiles(times: Counter[float]) -> dict[str, float]:
    ordered = sorted(times)
    ranks = list(accumulate(times[each] for each in ordered))
    return {name: ordered[bisect_left(ranks, share * ranks[-1])] for name, share in _SHARES.items()}
