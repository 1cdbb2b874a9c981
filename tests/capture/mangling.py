"""What TCP and capture tools do to the same traffic. Each takes segments and a `Random`."""

from tests.capture.packets import ACK, FIN, RST, SYN


def recut(segments, random, sizes=(1, 2, 3, 5, 7, 19, 100, 536, 1448)):
    """Joins neighbours, and cuts them elsewhere."""
    joined = []
    for each in segments:
        last = joined[-1] if joined else each
        follows = (last.source, last.sink, last.seq + len(last.data)) == (
            each.source,
            each.sink,
            each.seq,
        )
        if follows and last.data and each.data and not last.flags & FIN:
            joined[-1] = each.but(seq=last.seq, data=last.data + each.data)
        else:
            joined.append(each)
    out = []
    for each in joined:
        at = 0
        while not at or at < len(each.data):
            out.append(each.part(at, at := at + random.choice(sizes)))
    return out


def reorder(segments, random, reach=8):
    """The packets move, and the clock does not."""
    moved = sorted(enumerate(segments), key=lambda pair: pair[0] + random.uniform(0, reach))
    return [each.but(time=old.time) for (_, each), old in zip(moved, segments, strict=True)]


def mirror(segments, random):
    return [each for each in segments for _ in range(2)]


def retransmit(segments, random):
    """Parts of earlier segments come again."""
    out, sent = [], []
    for each in segments:
        out.append(each)
        if each.data and not each.flags & (FIN | RST):
            sent.append(each)
            old = random.choice(sent[-3:])
            out.append(old.part(random.randrange(len(old.data)), len(old.data)).but(time=each.time))
    return out


def keep_alive(segments, random):
    """A keep-alive repeats the last sequence number, with any octet."""
    out = []
    for each in segments:
        out.append(each)
        if each.data and not each.flags & (FIN | RST):
            out.append(each.but(seq=each.seq + len(each.data) - 1, data=b"?"))
    return out


def wrap(segments, random):
    """Each direction's sequence numbers pass 2**32 soon after they begin."""
    shifts = {}
    for each in segments:
        shifts.setdefault((each.source, each.sink), -each.seq - random.randrange(1, 120))
    return [
        each.but(
            seq=each.seq + shifts[each.source, each.sink],
            ack=each.ack + shifts.get((each.sink, each.source), 0),
        )
        for each in segments
    ]


def drop_syns(segments, random):
    return [each for each in segments if not each.flags & SYN]


def drop_startup(segments, random):
    return [each for each in segments if not each.data.startswith(b"MPA ID Re")]


def strip(segments, random):
    return drop_startup(drop_syns(segments, random), random)


def no_acks(segments, random):
    """As tools that make up TCP headers leave them."""
    return [each.but(ack=0) for each in segments if each.data or each.flags != ACK]


def everything(segments, random):
    for step in recut, retransmit, wrap, reorder:
        segments = step(segments, random)
    return segments


def stripped_and_recut(segments, random):
    return reorder(recut(strip(segments, random), random), random)


HARMLESS = recut, reorder, mirror, retransmit, keep_alive, wrap, drop_syns, no_acks, everything
STRIPPING = drop_startup, strip, stripped_and_recut
