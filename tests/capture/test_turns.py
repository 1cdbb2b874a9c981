"""A peer that freezes while no Read or command is open. The peers are a model."""

import pytest

from tests import wire
from tests.capture.packets import Result, Talk, response, write
from tests.capture.storage import nvme, nvme_done, nvme_link
from tests.capture.test_health import again, said, wait

SIDES = "initiator", "responder"
STEPS = 7  # in a round of rping


def rping(rounds):
    for n in range(rounds):
        yield 0, wire.send(2 * n + 1, bytes(16))
        yield 1, wire.read_request(n + 1, 7, 0, 4)
        yield 0, *response(b"ping")
        yield 1, wire.send(2 * n + 1, bytes(16))
        yield 0, wire.send(2 * n + 2, bytes(16))
        yield 1, *write(8, 0, b"ping")
        yield 1, wire.send(2 * n + 2, bytes(16))


def questions(count):
    return [(side, wire.send(n + 1, b"text")) for n in range(count) for side in (0, 1)]


def played(steps, pauses=None):
    """`pauses` gives the seconds that pass before a step."""
    talk = Talk().start()
    for index, (side, ulpdu) in enumerate(steps):
        wait(talk, (pauses or {}).get(index, 0)).send(side, ulpdu).raw(1 - side)
    return talk


@pytest.mark.parametrize("at", range(STEPS, 2 * STEPS))
def test_rping_frozen_at_any_step_names_that_side(at):
    steps = list(rping(3))
    result = played(steps, {at: 4}).close().read()
    assert said(result) == [("long-wait", SIDES[steps[at][0]])]
    assert result.finding.duration == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize(("steps", "frozen"), [(STEPS + 1, 1), (STEPS + 4, 0), (STEPS + 5, 1)])
def test_rping_whose_peer_gives_up_on_it(steps, frozen):
    talk = wait(played(list(rping(2))[:steps]), 10).close(1 - frozen)
    assert said(talk.read()) == [("long-wait", SIDES[frozen])]


def test_rping_may_linger_after_its_last_round():
    assert wait(played(rping(2)), 10).close().read().findings == []


def test_a_server_that_has_been_answering_is_named():
    assert said(played(questions(40), {61: 4}).read()) == [("long-wait", "responder")]
    for end in Talk.close, lambda talk: talk.reset(0):
        talk = end(wait(played(questions(30)[:-1]), 4))
        assert said(talk.read()) == [("long-wait", "responder")]
    other = Talk(("192.0.2.1", 9), time=5).segments
    still_open = played(questions(30)[:-1]).segments + other
    assert said(Result(still_open)) == [("long-wait", "responder")]


def test_a_client_may_rest():
    assert wait(played(questions(80), {60: 4, 120: 2}), 9).close().read().findings == []


@pytest.mark.parametrize("commands", [True, False])
def test_a_storage_command_may_wait_for_an_event_whether_or_not_it_is_decoded(commands):
    link = nvme_link(queue=0)
    for id in range(30):
        link.say(0, nvme(id, 0x18, length=0)).say(1, nvme_done(id))
    link.say(0, nvme(30, 0x0C, length=0)).wait(4).close()
    assert Result(link.segments, commands=commands).findings == []


def test_without_a_habit_nothing_is_expected():
    always_slow = played(questions(40), dict.fromkeys(range(1, 80, 2), 0.9) | {79: 1.1})
    few = played(questions(5), {9: 4})
    stream = [(0, wire.send(n)) for n in range(1, 200)]
    for n in range(30):
        stream.insert(5 * n + 1, (1, wire.send(n + 1)))  # credits
    for talk in always_slow, few, wait(played(stream), 4).close():
        assert talk.read().findings == []


def test_a_lost_question_is_not_the_servers_fault():
    talk = played(questions(30)).send(0, wire.send(31, b"text"))
    talk = wait(again(again(talk, -1, 1), -1, 2), 3).reset(0)
    assert "long-wait" not in talk.read().rules


def test_nobody_is_named_for_time_that_the_capture_lacks():
    talk = played(list(rping(9)), dict.fromkeys(range(21, 42), 0.2))
    del talk.segments[5 + 2 * 21 : 5 + 2 * 42]
    assert "long-wait" not in talk.read().rules
