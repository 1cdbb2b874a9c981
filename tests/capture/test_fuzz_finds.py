"""What the capture fuzzer has found."""

import pytest

from tests.capture.packets import ip
from tests.capture.test_files import V4, check


@pytest.mark.parametrize("tag", [b"", b"\x81\0\0\5"], ids=["plain", "vlan"])
def test_a_last_fragment_whose_frame_is_shorter_than_any_tcp_segments(tag):
    """On the host that sends it, a frame is captured before Ethernet pads it to 60 octets."""

    def frames(segment):
        hosts, tcp = (segment.source[0], segment.sink[0]), segment.tcp()
        cut = len(tcp) - 1 & ~7
        for packet in ip(*hosts, 6, tcp[:cut], 0x2000), ip(*hosts, 6, tcp[cut:], cut // 8):
            yield bytes(12) + tag + b"\x08\x00" + packet

    check([frame for segment in V4 for frame in frames(segment)])
