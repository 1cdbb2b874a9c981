"""TCP's flags, and its sequence numbers, which wrap."""

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
MASK = 0xFFFFFFFF

MAX_WINDOW = 1 << 30  # the most that TCP allows (RFC 7323 section 2.3)
NEAR = 1 << 24  # a number further ahead than this belongs to some other connection


def distance(seq: int, base: int) -> int:
    return (seq - base + (1 << 31) & MASK) - (1 << 31)
