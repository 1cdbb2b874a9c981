"""Two files of one link, from ends whose clocks differ and which did not capture together."""

import pytest

from tests import wire
from tests.capture import storage
from tests.capture.packets import CLIENT, Talk, pcap
from tests.capture.test_health import wait

DELAY = 0.0002  # of the link


def loaded():
    """A command is open at every moment, for eight seconds."""
    link = storage.nvme_link().say(0, storage.nvme(0))
    for id in range(1, 80):
        link.say(0, storage.nvme(id)).wait(0.1).say(1, storage.nvme_done(id - 1))
    link.say(1, storage.nvme_done(79)).close()
    return [each.but(time=each.time + 1000) for each in link.segments]


def at_the_server(segments, ahead):
    return [
        each.but(time=each.time + ahead + (DELAY if each.source == CLIENT else -DELAY))
        for each in segments
    ]


@pytest.fixture
def merged(tmp_path):
    def read(*files):
        paths = [tmp_path / name for name in "ab"]
        for path, segments in zip(paths, files, strict=True):
            path.write_bytes(pcap(segments))
        return storage.Commands(tuple(paths))

    return read


@pytest.mark.parametrize("ahead", [0.06, 3, -3, 100, -100])
@pytest.mark.parametrize(
    ("first", "second"),
    [((0, 80), (0, None)), ((80, None), (0, None)), ((0, 100), (60, None)), ((60, None), (0, 100))],
)
def test_the_second_file_is_put_on_the_first_ones_clock(merged, ahead, first, second):
    segments = loaded()
    result = merged(segments[slice(*first)], at_the_server(segments[slice(*second)], ahead))
    way = "ahead of" if ahead > 0 else "behind"
    assert result.rules == ["clock-offset"]
    assert f"b is {abs(ahead):.3f} s {way} that of" in result.finding.text
    assert (len(result.commands), result.connection.retransmissions) == (80, 0)
    assert result.connection.longest_silence == pytest.approx(0.101, abs=0.001)


def test_clocks_that_agree_are_left_alone(merged):
    assert merged(loaded(), at_the_server(loaded(), 0.001)).findings == []


def test_keep_alives_in_a_ring_are_not_taken_for_copies(merged):
    talk = Talk().start().send(0, wire.send(1)).raw(1)
    for _ in range(8):
        wait(talk, 10).raw(0).raw(1)
        talk.segments[-2] = talk.segments[-2].but(seq=talk.next[0] - 1)
    assert merged(talk.segments[:15], talk.segments[15:]).findings == []
