"""The order of records and traffic in each of perftest's six tests, for either side."""

from collections.abc import Iterator

import iwarp
from iwarp._cli.perf.control import Control
from iwarp._cli.perf.plan import Plan, Result
from iwarp._cli.perf.traffic import Traffic


def play(control: Control, traffic: Traffic, plan: Plan) -> Iterator[Result]:
    """Begins once the data connection is up. Yields what this side learns of each size."""
    control.records(1)
    control.ours = traffic.region.remote
    stag, offset = control.records(4 if plan.latency and plan.op != "send" else 3)
    traffic.remote = iwarp.RemoteBuffer(stag, offset, min(max(*plan.sizes, 4), 2**64 - offset))

    last = None
    for size in plan.sizes:
        if plan.op == "send":
            control.records(1)
        if last := _traffic(control, traffic, plan, size):
            yield last

    if (plan.op, plan.latency) == ("write", True):
        return
    if (plan.op, plan.latency) == ("send", False) and plan.size:
        return  # the record that stopped the clock was the last
    control.records(1, patient=not last)  # the target of one-sided work waits out the whole test
    if plan.op != "send" and not plan.latency:
        theirs = control.report(last)
        control.records(1)
        if theirs and not control.client:
            yield theirs


def _traffic(control: Control, traffic: Traffic, plan: Plan, size: int) -> Result | None:
    client = control.client
    if plan.latency:
        return traffic.round_trips(size, client=client) if client or plan.op != "read" else None
    if plan.op != "send":
        return traffic.stream(size) if client else None
    if client:  # the server answers this record once it has every Send
        return traffic.stream(size, finish=lambda: control.records(1))
    result = traffic.take_stream(size)
    control.records(1)
    return result
