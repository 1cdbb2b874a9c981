"""Runs the two sides of a measurement in two fresh processes."""

import math
import multiprocessing
import os
import random
import statistics
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection as Pipe
from time import perf_counter
from typing import Any

MIB = 1 << 20
SECONDS = 0.6  # of each measurement
DEPTH = 16  # requests under way in a pipeline
# Connections in a measurement. Each holds a port in TIME_WAIT for a minute, and there are 28,000.
VISITS = 400

Address = tuple[str, int]
Announce = Callable[[Address], None]
Trial = Callable[[], float]


def payload(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def check(received: bytes | bytearray, size: int | None = None) -> None:
    if received != payload(len(received) if size is None else size):
        raise AssertionError("the data arrived changed")


def repeat(step: Callable[[], object], finish: Callable[[], object] = lambda: None) -> float:
    """Steps a second. The clock stops after `finish`, which waits until all has arrived."""
    for _ in range(20):
        step()
    finish()
    started, count = perf_counter(), 0
    while perf_counter() < started + SECONDS:
        step()
        count += 1
    finish()
    return count / (perf_counter() - started)


def median_time(step: Callable[[], object]) -> float:
    """In microseconds."""
    times, end = [], perf_counter() + SECONDS
    while (started := perf_counter()) < end:
        step()
        times.append(perf_counter() - started)
    return statistics.median(times) * 1e6


async def median_awaited(step: Callable[[], Awaitable[object]]) -> float:
    times, end = [], perf_counter() + SECONDS
    while (started := perf_counter()) < end:
        await step()
        times.append(perf_counter() - started)
    return statistics.median(times) * 1e6


def median_visit(visit: Callable[[], bytes]) -> float:
    """In microseconds. A visit returns the answer that it was given."""
    times = []
    for _ in range(VISITS):
        started = perf_counter()
        answer = visit()
        times.append(perf_counter() - started)
        check(answer, 64)
    return statistics.median(times) * 1e6


def pin(side: int) -> None:
    """Gives each side a core of its own, or the scheduler's choice would decide the result."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[side % len(cores)]])


def _serve(server: Callable[..., object], pipe: Pipe, arguments: dict[str, Any]) -> object:
    pin(0)
    return server(pipe.send, **arguments)


def _drive(client: Callable[..., float], pipe: Pipe, arguments: dict[str, Any]) -> float:
    pin(1)
    if not pipe.poll(60):
        raise TimeoutError("the server did not start")
    return client(pipe.recv(), **arguments)


def both_sides(
    server: Callable[..., Any], client: Callable[..., float], **arguments: Any
) -> tuple[Any, float]:
    """The server is given a function by which to announce its address, and the client that."""
    context = multiprocessing.get_context("spawn")
    heard, told = context.Pipe(duplex=False)
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        serving = first.submit(_serve, server, told, arguments)
        figure = second.submit(_drive, client, heard, arguments).result()
        return serving.result(), figure


def measure(server: Callable[..., Any], client: Callable[..., float], **arguments: Any) -> float:
    return both_sides(server, client, **arguments)[1]


def compare(ours: Trial, peers: dict[str, Trial], rounds: int) -> tuple[float, dict[str, float]]:
    """Our figure and each peer's, from the round whose ratio to the first peer is the median."""
    mine: list[float] = []
    theirs: dict[str, list[float]] = {name: [] for name in peers}
    turns = [(mine, ours), *((theirs[name], trial) for name, trial in peers.items())]
    for _ in range(rounds):
        for figures, trial in turns:
            figures.append(trial())
        turns.reverse()  # what ran just before sways a figure, so nobody always goes first
    first = next(iter(theirs.values()), [1.0] * rounds)
    at = sorted(range(rounds), key=lambda each: mine[each] / first[each])[rounds // 2]
    return mine[at], {name: its[at] for name, its in theirs.items()}


def digits(figure: float, count: int) -> str:
    """The figure to so many significant digits, with no exponent."""
    rounded = float(f"{figure:.{count - 1}e}")
    return f"{rounded:,.{max(0, count - 1 - math.floor(math.log10(rounded)))}f}"


def ratio_of(ours: str, theirs: str) -> str:
    """The ratio of two figures as they are printed, so that it agrees with them."""
    return digits(float(ours.replace(",", "")) / float(theirs.replace(",", "")), 2)
