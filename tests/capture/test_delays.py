"""The retransmissions and zero windows that the TCP stage records."""

from random import Random

import pytest

from iwarp.capture._analyser import Analyser
from iwarp.capture._detail import Detail
from iwarp.capture._tcp.delays import MAX_DELAYS
from tests import wire
from tests.capture import mangling
from tests.capture.packets import Result, Talk


def delays(segments, sender="initiator"):
    exchanges = []

    class Watching(Analyser):
        def _observe(self, exchange):
            exchanges.append(exchange)
            return super()._observe(exchange)

    frames = [(1, each.ethernet(), 0, each.time, None) for each in segments]
    list(Watching(detail=Detail()).read(frames))
    return exchanges[0].stream(sender).delays


def spans(segments, sender="initiator"):
    found = delays(segments, sender).during(0, 999)
    return [(each.cause, each.began.packet, each.ended and each.ended.packet) for each in found]


def sends(count):
    talk = Talk().start()
    for msn in range(1, count + 1):
        talk.send(0, wire.send(msn, b"data"))
    return talk


def test_a_segment_that_is_seen_three_times_is_one_delay():
    segments = sends(1).segments
    segments += [segments[-1].but(time=0.2), segments[-1].but(time=0.6)]
    assert spans(segments) == [("retransmission", 6, 8)]
    assert delays(segments).retransmitting == pytest.approx(0.594)
    assert spans(segments, "responder") == []
    assert delays(segments).during(0.7, 1) == []


def test_a_segment_that_was_lost_before_the_capture_point():
    segments = sends(3).segments
    segments.append(segments.pop(5).but(time=0.2))
    assert spans(segments) == [("retransmission", 6, 8)]


def test_a_fast_retransmission():
    segments = sends(4).segments
    assert spans([*segments, segments[5].but(time=segments[-1].time)]) == [
        ("retransmission", 9, 10)
    ]


@pytest.mark.parametrize("mangle", [mangling.mirror, mangling.keep_alive, mangling.wrap])
def test_what_is_no_retransmission(mangle):
    assert spans(mangle(sends(9).close().segments, Random(1))) == []


def test_a_zero_window_holds_up_the_other_side():
    segments = sends(1).raw(1).raw(1).raw(1).raw(1).segments
    for index in 6, 7, 9:
        segments[index] = segments[index].but(window=0)
    assert spans(segments) == [("zero-window", 10, None), ("zero-window", 7, 9)]
    assert spans(segments, "responder") == []


def test_made_up_headers_with_no_window():
    assert spans([each.but(window=0) for each in sends(3).segments]) == []


def test_only_the_latest_are_kept():
    segments = sends(1).raw(1).segments
    segments += [segments[-1].but(window=0), segments[-1]] * 500
    assert (Result(segments).connection.zero_windows, len(spans(segments))) == (500, MAX_DELAYS)
