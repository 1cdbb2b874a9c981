"""Frames as files hold them, and the link types that say how each begins."""

import zlib

from iwarp.capture._net.files.foreign import ERF_CURE, ETL_CURE


class Vantage:
    """One of several files or interfaces, which may each have captured the same packet."""

    ended = False  # it has no more frames


# Link type, octets, length on the wire, time, and its vantage if the capture has several.
Frame = tuple[int, bytes, int, float, Vantage | None]

ETHERNET, RAW_IP, WIFI, ETW = 1, 101, 105, 290
NO_PACKET = -1  # a note about the capture, which takes a packet's number

# For each link type, the size of its header and where its EtherType is, if it has one.
LINK_TYPES: dict[int, tuple[int, int | None]] = {
    ETHERNET: (14, 12),
    113: (16, 14),  # Linux cooked v1
    276: (20, 0),  # Linux cooked v2
    0: (4, None),  # BSD loopback
    108: (4, None),  # OpenBSD loopback
    **dict.fromkeys((12, 14, RAW_IP, 228, 229), (0, None)),
}
_FOREIGN = {WIFI: "802.11", 127: "802.11", 197: "ERF", 247: "InfiniBand", ETW: "Windows events"}
_CURES = {197: ERF_CURE, ETW: f"if you have the ETL file, {ETL_CURE}"}


def unknown_link_type(number: int) -> str:
    name = f" ({_FOREIGN[number]})" if number in _FOREIGN else ""
    cure = f"; {_CURES[number]}" if number in _CURES else ""
    return f"link type {number}{name} is not Ethernet, Linux cooked, BSD loopback or raw IP{cure}"


def without_fcs(frame: Frame) -> Frame:
    """An IP length of 0 means the rest of the frame, which must not take in the check sequence.

    Some files claim one that their frames lack, so it is removed only if it is right. A wrong one
    lies beyond the IP length, and does no harm.
    """
    link_type, data, _, time, vantage = frame
    if len(data) > 4 and zlib.crc32(data[:-4]) == int.from_bytes(data[-4:], "little"):
        return link_type, data[:-4], len(data) - 4, time, vantage
    return frame
