"""The same script gives the same results with the fast path on and off."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iwarp.rdmap._handover import Handover
from tests.fuzz.fast_path import PHRASES, check, opening, seeds

openings = st.builds(
    opening,
    st.integers(0, 63),
    st.binary(min_size=3, max_size=3),
    *[st.sampled_from([0, 0, 0, 1, 2, 3])] * 3,
)
sound = st.sampled_from([bytes(phrase) for phrase in PHRASES.values()])
RECEIVES = bytes(PHRASES["post_recv"]) * 3 + bytes(PHRASES["post_read"]) * 2


@st.composite
def spoilt(draw):
    phrase = bytearray(draw(sound))
    phrase[draw(st.integers(0, len(phrase) - 1))] = draw(st.integers(0, 255))
    return bytes(phrase)


@given(openings, st.lists(sound, min_size=8, max_size=40))
@settings(max_examples=max(200, settings.default.max_examples))
def test_sound_traffic(start, phrases):
    check(start + RECEIVES + b"".join(phrases))


@given(openings, st.lists(sound, max_size=12), spoilt() | st.binary(max_size=30), st.lists(sound))
@settings(max_examples=max(200, settings.default.max_examples))
def test_traffic_that_goes_wrong(start, before, fault, after):
    check(start + RECEIVES + b"".join([*before, fault, *after]))


def test_the_scripts_do_reach_the_fast_path():
    carried = [check(seed) for seed in seeds()]
    assert all(carried[:16])
    assert sum(carried) > 500


def test_a_difference_would_be_seen(monkeypatch):
    def lose_count(self, numbers, count=Handover.count):
        count(self, numbers)
        self.received.fpdus += 1

    monkeypatch.setattr(Handover, "count", lose_count)
    with pytest.raises(AssertionError, match="with the fast path, it gave"):
        check(next(seeds()))
