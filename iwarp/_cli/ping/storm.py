"""Many clients at once, or one that keeps reconnecting: `--connections` and `--reconnect`."""

import itertools
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import iwarp
from iwarp._cli.ping import rping
from iwarp._cli.ping.tally import Tally

MAX_CONNECTIONS = 16384
_MOST_MEMORY = 1 << 30  # for all the clients' buffers
_DESCRIPTORS_EACH, _SPARE_DESCRIPTORS = 3, 64  # a socket, a wake-up and a port mapper query
_PAUSE = 0.1  # after a failure, or a peer that is down would be flooded


@dataclass(frozen=True)
class Storm:
    connect: Callable[[], iwarp.Connection]
    clients: int
    rounds: int  # for each client; 0 has no end
    reconnect: bool  # for each round
    size: int
    timeout: float

    def run(self, tally: Tally) -> None:
        """Each client has a thread, and they all start together."""
        if 2 * self.size * self.clients > _MOST_MEMORY:
            raise ValueError("--connections times --size must be at most 512 MiB")
        _allow_descriptors(_DESCRIPTORS_EACH * self.clients + _SPARE_DESCRIPTORS)
        threading.stack_size(rping.STACK_SIZE)
        start, all_tried = threading.Event(), threading.Barrier(self.clients)

        def client() -> None:
            start.wait()
            if self.reconnect:
                self._churn(tally)
            else:
                self._stay(tally, all_tried)

        threads = [threading.Thread(target=client, daemon=True) for _ in range(self.clients)]
        try:
            for thread in threads:
                thread.start()
        except RuntimeError:
            raise ValueError(f"this process cannot start {self.clients} threads") from None
        start.set()
        for thread in threads:
            while thread.is_alive():
                thread.join(1)  # an endless wait ignores Ctrl-C on Windows

    def _stay(self, tally: Tally, all_tried: threading.Barrier) -> None:
        """It closes only when the others have finished, so the peer has had them all at once."""
        try:
            conn = self._open(tally)
            is_sound = conn is not None and self._ping(conn, self.rounds, tally)
        finally:
            all_tried.wait()
        if conn and is_sound:
            _close(conn, tally)

    def _churn(self, tally: Tally) -> None:
        for _ in range(self.rounds) if self.rounds else itertools.count():
            conn = self._open(tally)
            if not (conn and self._ping(conn, 1, tally) and _close(conn, tally)):
                time.sleep(_PAUSE)

    def _open(self, tally: Tally) -> iwarp.Connection | None:
        started = time.perf_counter()
        try:
            conn = self.connect()
        except (iwarp.Error, OSError) as error:
            tally.add_failure("set-up", error)
            return None
        tally.add_set_up(time.perf_counter() - started, conn.negotiated)
        return conn

    def _ping(self, conn: iwarp.Connection, rounds: int, tally: Tally) -> bool:
        try:
            each_round = rping.client_rounds(conn, self.size, self.timeout)
            for _ in itertools.islice(each_round, rounds or None):
                tally.add_round()
        except (iwarp.Error, OSError) as error:
            tally.add_failure("round", error)
            conn.disconnect()
            return False
        return True


def _close(conn: iwarp.Connection, tally: Tally) -> bool:
    """A peer that has dropped the connection meanwhile has failed too."""
    error = conn.error
    try:
        conn.close()
    except iwarp.Error as raised:
        error = raised
    if error and not isinstance(error, iwarp.Closed):
        tally.add_failure("close", error)
        return False
    return True


def _allow_descriptors(needed: int) -> None:
    """Or our own limit would show as the peer's failures."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (OSError, ValueError):
            raise ValueError(
                f"so many connections need {needed} open files, and `ulimit -Hn` allows {hard}"
            ) from None
