"""The order of records and traffic in each of perftest's six tests, for either side."""

from collections.abc import Iterator

from iwarp._cli.perf.control import Control
from iwarp._cli.perf.plan import Plan, Result
from iwarp._cli.perf.traffic import Traffic


def play(control: Control, traffic: Traffic, plan: Plan) -> Iterator[Result]:
    """Begins once the data connections are up. Yields what this side learns of each size."""
    control.meet()
    control.ours = traffic.advertised
    control.advertise()
    if plan.op == "send":
        control.meet()
    traffic.aim_at(control.advertise())
    if plan.op != "send":
        for _ in range(2 if plan.latency else 1):
            control.meet()

    last = None
    for size in plan.sizes:
        if plan.op == "send":
            control.meet()
        if last := _traffic(control, traffic, plan, size):
            yield last

    if (plan.op, plan.latency) == ("write", True):
        return
    if (plan.op, plan.latency) == ("send", False) and plan.size:
        return  # the record that stopped the clock was the last
    control.meet(patient=not last)  # the target of one-sided work waits out the whole test
    if plan.op != "send" and not plan.latency:
        theirs = control.report(last)
        control.meet()
        if theirs and not control.client:
            yield theirs


def _traffic(control: Control, traffic: Traffic, plan: Plan, size: int) -> Result | None:
    client = control.client
    if plan.latency:
        return traffic.round_trips(size, client=client) if client or plan.op != "read" else None
    if plan.op != "send":
        return traffic.stream(size) if client else None
    if client:  # the server answers this record once it has every Send
        return traffic.stream(size, finish=control.meet)
    result = traffic.take_stream(size)
    control.meet()
    return result
