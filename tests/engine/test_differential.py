"""The same script gives the same results on both engines."""

import errno

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iwarp._sockets
from iwarp import rdmap
from iwarp._endpoint.engine.native import NativeEngine
from iwarp._endpoint.transport import transport
from tests import wire
from tests.fuzz.engines import (
    ENDINGS,
    FLAGS,
    MOST_WORK,
    PHRASES,
    REMOTE,
    RTRS,
    check,
    fill,
    opening,
    script,
    seeds,
)

pytestmark = pytest.mark.usefixtures("c_engine")

depths = st.sampled_from([0, 0, 0, 1, 2, 3])
openings = st.builds(
    lambda flags, **rest: opening(*flags, **rest) + script("post_recv") * 3,
    st.sets(st.sampled_from(FLAGS), max_size=6),
    cuts=st.binary(min_size=3, max_size=3),
    ird=depths,
    ord=depths,
    mulpdu=depths,
    rtr=st.sampled_from(RTRS),
    heard=st.sampled_from([True, True, True, False]),
)
sound = st.sampled_from(list(PHRASES.values()))


@st.composite
def spoilt(draw):
    phrase = bytearray(draw(sound))
    phrase[draw(st.integers(0, len(phrase) - 1))] = draw(st.integers(0, 255))
    return bytes(phrase)


@given(openings, st.lists(sound, min_size=8, max_size=40))
@settings(max_examples=max(200, settings.default.max_examples))
def test_sound_traffic(start, phrases):
    check(start + b"".join(phrases))


@given(
    openings,
    st.lists(sound, max_size=12),
    spoilt() | st.binary(max_size=30) | st.sampled_from(list(ENDINGS.values())),
    st.lists(sound),
)
@settings(max_examples=max(200, settings.default.max_examples))
def test_traffic_that_goes_wrong_or_ends(start, before, fault, after):
    check(start + b"".join([*before, fault, *after]))


def test_the_seeds_reach_every_operation_and_state():
    plays = [check(seed) for seed in seeds()]
    for direction in ("messages_sent", "messages_received"):
        counts = [getattr(play.conn.counters, direction) for play in plays]
        unseen = {name for name in counts[0] if not any(each[name] for each in counts)}
        assert unseen == set()
    facts = [each[0] for play in plays for each in play.trace if isinstance(each[0], dict)]
    for name in ("paused", "starved", "holding", "heard", "idle", "told", "posted", "unread"):
        assert {bool(state[name]) for state in facts} == {False, True}, name


def test_a_difference_would_be_seen(monkeypatch):
    def miscount(self, *, sent, counters=NativeEngine.counters):
        (result := counters(self, sent=sent)).fpdus += 1
        return result

    monkeypatch.setattr(NativeEngine, "counters", miscount)
    with pytest.raises(AssertionError, match="the C engine gave"):
        check(next(seeds()))


@pytest.mark.parametrize("receives", ["ring", "posted"])
def test_a_mistaken_recv_into_lends_nothing(receives):
    def then(play):
        play.say(wire.send(1, b"half", last=False))
        play.attempt(play.conn.recv_into, lent := play.guarded(8), 0)
        assert "receives='auto'" in play.trace[-1][1]
        play.transport.verbs.take([], 0, lent)  # as it is while such a call waits
        play.say(wire.send(1, b"more", mo=4))
        play.transport.verbs.end_loan(lent)
        assert b"half" not in bytes(lent)

    first = check(opening(receives) + script("post_recv"), then).completions[0]
    assert (first.length, first.data) == (8, b"halfmore" if receives == "ring" else None)


def test_only_work_that_has_not_begun_is_withdrawn():
    def then(play):
        for _ in range(2):  # ORD lets only the first begin
            with pytest.raises(iwarp.Timeout) as caught:
                play.conn.read(REMOTE[:4], play.guarded(4), timeout=0)
            play.note(str(caught.value))
        play.settle()
        play.say(play.sent[-1].response(b"late"))

    play = check(opening(ord=2), then)
    assert [each.opcode for each in play.sent] == [wire.READ_REQUEST]
    assert b"late" not in b"".join(next(f[0] for f in play.trace[::-1] if type(f[0]) is list))


def test_a_closing_connection_drops_what_it_cannot_take():
    """It goes on answering until its own work is done, and a Send needs no receive."""
    start = opening("posted") + script("post_read", "disconnect", "send", "long send", "read")
    play = check(start + script("deliver", "answer", "read", "fetch_add", "deliver", "fin"))
    assert [each.opcode for each in play.sent] == [wire.READ_REQUEST, wire.READ_RESPONSE]
    start = opening(heard=False) + script("stall", "post_send", "disconnect", "read", "unstall")
    assert wire.READ_RESPONSE in [each.opcode for each in check(start).sent]
    assert type(play.conn.error) is iwarp.Closed


@pytest.mark.parametrize(
    ("last_words", "error"),
    [
        ([], iwarp.Closed),
        ([wire.send(1, b"whole")], iwarp.Closed),
        ([wire.send(1, b"whole"), wire.terminate("12020000")], iwarp.Terminated),
    ],
)
def test_a_send_that_fails_first_reads_what_the_peer_left(last_words, error):
    def then(play):
        play.peer.sendall(wire.stream(last_words, crc=False))
        play.peer.close()
        play.attempt(play.conn.send, b"too late")

    play = check(opening(), then)
    assert type(play.conn.error) is error
    assert ((iwarp.Message(b"whole"),) in play.trace) == bool(last_words)


@pytest.mark.parametrize("is_terminating", [False, True])
def test_a_reset_that_is_found_while_nothing_is_read(is_terminating):
    def then(play):
        play.say(wire.send(1, bytes(1500)), *[wire.send(9)] * is_terminating)
        play.peer.sendall(wire.fpdu(wire.send(2, b"behind"), crc=False))
        play.engine.fail(errno.ECONNRESET)
        play.transport.attend()

    play = check(opening("cramped"), then)
    assert type(play.conn.error) is (iwarp.Terminated if is_terminating else iwarp.ConnectionLost)
    assert ((iwarp.Message(b"behind"),) in play.trace) != is_terminating


def test_a_full_send_queue_refuses_work():
    play = check(opening(ord=2) + script("post_read") * (MOST_WORK + 1))
    assert (iwarp.QueueFull, f"the send queue is full: it is {MOST_WORK} deep") in play.trace


def test_an_engine_can_be_made_to_read_past_max_unread():
    def then(play):
        for octets in 2000, -2000:
            play.engine.widen(octets)
            play.transport.attend()
            play.say(wire.send(1 + (octets < 0), bytes(1500)))
            assert (play.engine.unread, play.engine.paused) == (1, octets < 0)

    assert len(check(opening("cramped"), then).sent) == 0


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
def test_a_changed_mss_is_followed_from_the_same_message(rig, monkeypatch):
    def sizes(in_c):
        stale = [536]
        with monkeypatch.context() as patch:
            patch.setattr(transport, "USES_C", in_c)
            patch.setattr(iwarp._sockets, "emss", lambda sock: stale.pop() if stale else emss(sock))
            conn, peer = rig.against_model()
            for _ in range(40):
                conn.send(bytes(1000))
        found = []
        while sum(found) < 40_000:
            found.append(len(peer.next().payload))
        return found

    emss = iwarp._sockets.emss
    assert sizes(True) == sizes(False) == [512, 488] * 32 + [1000] * 8


def test_a_call_is_given_up_at_any_stage():
    """An atomic that is outstanding, and a Send that is framed but that TCP has not taken."""

    def then(play):
        play.junk += fill(play.ours)
        play.stalled = True
        for work in rdmap.Send(buffer := bytearray(b"framed")), rdmap.FetchAdd(REMOTE, 1):
            play.engine.perform(work, 0)
            play.conn._calls.abandon(work)
        buffer.clear()
        play.unstall()
        play.engine.perform(work := rdmap.FetchAdd(REMOTE, 2), 0)
        play.conn._calls.abandon(work)

    sent = check(opening(), then).sent
    assert [each.opcode for each in sent] == [wire.SEND, wire.ATOMIC_REQUEST]
    assert sent[0].payload == b"framed"


def test_a_close_for_a_failure_ends_in_a_terminate():
    def then(play):
        play.conn._qp.failure = "the handler failed"
        play.conn.disconnect()

    assert check(opening(), then).sent[-1].code == (0, 0, 0)
