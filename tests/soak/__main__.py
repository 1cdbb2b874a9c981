"""Connection churn and mixed checked traffic over a lossy link. It needs root and nftables.

uv run --extra test python -m tests.soak
"""

import argparse
import collections
import json
import resource
import select
import sys
import time

from tests.soak import hosts, traffic

FRONTS = "blocking", "asyncio"
NAMES = [f"{front} {role}" for role in ("client", "server") for front in FRONTS]
# What a process may gain after the first round. The counts are exact, all but the first.
SLACK = {
    "resident KiB": 32768,  # each thread's arena keeps some of what has been freed
    "allocated KiB": 2048,  # the shared read buffers, which are made as threads need them
    "objects": 1000,
    "descriptors": 0,
    "threads": 0,
}


def ask(parties, *order, within=3 * traffic.PATIENCE):
    for party in parties:
        print(json.dumps(order), file=party.stdin, flush=True)
    answers = {}
    while waiting := [party.stdout for party in parties if party.stdout not in answers]:
        for output in select.select(waiting, [], [], within)[0] or sys.exit(f"{order[0]} hangs"):
            answers[output] = json.loads(output.readline() or sys.exit("a process has failed"))
    return [answers[party.stdout] for party in parties]


def growth(first, last):
    return [
        f"the {name}'s {what} grew from {before[what]} to {after[what]}"
        for name, before, after in zip(NAMES, first, last, strict=True)
        for what, slack in SLACK.items()
        if after[what] > before[what] + slack
    ]


def soak(near, far, seconds, rounds):
    """Returns what was wrong. Between rounds only the lasting connections are open."""
    clients, servers = (
        [host.python("-m", "tests.soak.party", front) for front in FRONTS] for host in (near, far)
    )
    addresses = [(far.address, port) for port in ask(servers, "listen", far.address)]
    history, each = [], seconds / rounds
    print("After each round:", ", ".join(SLACK))
    print("     ", *(f"{name:>26}" for name in NAMES))
    for round in range(1, rounds + 1):
        ask(clients, "work", addresses, each, round, within=each + 3 * traffic.PATIENCE)
        history.append(ask(clients, "measure", 0) + ask(servers, "measure", len(clients)))
        cells = ("{:7}{:6}{:7}{:3}{:3}".format(*held.values()) for held in history[-1])
        print(f"{round:5}", *cells, flush=True)
    made, served = (
        sum(map(collections.Counter, ask(parties, "finish")), collections.Counter())
        for parties in (clients, servers)
    )
    print("Checked:", ", ".join(f"{count:,} {what}" for what, count in sorted(made.items())))
    return growth(history[0], history[-1]) + [
        f"the clients count {made[what]} {what}, and the servers {served[what]}"
        for what in ("connections", "Sends")
        if made[what] != served[what] or not made[what]
    ]


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--seconds", type=float, default=600, help="of traffic (default: 600)")
    parser.add_argument("--rounds", type=int, default=10, choices=range(2, 101), metavar="N")
    parser.add_argument("--loss", type=float, default=0.01, help="each way (default: 0.01)")
    arguments, started = parser.parse_args(), time.monotonic()
    with hosts.joined() as both:
        for host in both:
            host.lose(arguments.loss)
        wrong = soak(*both, arguments.seconds, arguments.rounds)
        arrived, dropped = map(sum, zip(*(host.packets() for host in both), strict=True))
    used, took = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic() - started
    print(f"The link dropped {dropped:,} of {arrived:,} packets.")
    print(f"It took {took:.0f} s, and {used / took:.2f} of a core.")
    if not dropped:
        wrong.append("the link lost nothing, so it proved nothing")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
