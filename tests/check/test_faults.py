"""Each case fails against a model that has the one fault which the case is about."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from iwarp.check import _runner as runner
from tests import wire
from tests.check.rig import ROLES, modelled, results, verdicts

PAIRS = [(role, case) for role in ROLES for case in runner.choose(role)]
ASKS_FOR_MARKERS = {
    *("marker-reserved", "marker-low-bits", "marker-between", "marker-in-header"),
    *("marker-before-crc", "markers-several", "marker-wrong"),
}
BREAK_EVERY_ROUND = "crc-sent", "round-trip", "sends-write-rtr"
# These faults need the model to act within a pause of the checker's, which follows the timeout.
TIMED = "cut-", "straddled", "startup-", "whole-fpdu-awaited", "responder-waits", "rtr-awaited"


def trial(role, case):
    options = {"markers": case.title in ASKS_FOR_MARKERS, "crc": case.title != "crc-off"}
    timeout = 30 if case.title.startswith(TIMED) else 4
    with modelled(role, case.title, timeout=timeout, **options) as (model, target):
        # The control shows that the model is not simply broken.
        control = "wrong-key" if case.title in BREAK_EVERY_ROUND else "round-trip"
        found = results(target, [case, *runner.choose(role, [control])])
        return model.fired, found[case.title], found[control]


@pytest.fixture(scope="module")
def trials(request):
    """A check that is left out shows only when a wait runs out, so they all wait together."""
    wanted = [
        (item.callspec.params["role"], item.callspec.params["case"])
        for item in request.session.items
        if item.module is request.module and "trials" in item.fixturenames
    ]
    with ThreadPoolExecutor(24) as pool:
        return {pair: pool.submit(trial, *pair) for pair in wanted}


@pytest.mark.parametrize(("role", "case"), PAIRS, ids=[f"{r}-{c.title}" for r, c in PAIRS])
def test_a_case_finds_its_fault(trials, role, case):
    fired, result, control = trials[role, case].result()
    assert (result.verdict, fired) == ("fail", True), result.actual
    assert "before the case began" not in result.actual
    assert control.verdict == "pass", control.actual


@pytest.mark.parametrize("role", ROLES)
def test_the_model_with_no_fault_passes_every_case(role):
    with modelled(role, markers=True, crc=False) as (model, target):
        found = results(target, runner.choose(role))
    assert (verdicts(found, "fail"), list(verdicts(found, "skip"))) == ({}, ["crc-one-sided"])
    with modelled(role) as (_, target):
        assert (
            results(target, runner.choose(role, ["crc-one-sided"]))["crc-one-sided"].verdict
            == "pass"
        )
    if role == "initiator":  # either of these Replies crashes siw's kernel
        lengths = [(int.from_bytes(frame[18:]), frame[16] & wire.S) for frame in model.frames]
        assert len(lengths) > 100
        assert not [each for each in lengths if each[0] > 256 or (each[1] and each[0] < 4)]


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("fault", "due"), [("bare-close", ("Terminate:", "a Terminate,")), ("wrong-code", "Terminate:")]
)
def test_only_the_right_terminate_will_do(role, fault, due):
    cases = [case for case in runner.choose(role) if case.expected.startswith(due)]
    with modelled(role, fault, markers=True) as (_, target):
        found = results(target, cases)
    assert len(found) > 25
    assert verdicts(found, "fail").keys() == found.keys()


@pytest.mark.parametrize("role", ROLES)
def test_a_peer_that_sends_nonsense_gets_verdicts_and_never_a_traceback(role):
    with modelled(role, markers=True) as (model, target):
        model.fault, target.timeout = "garbled", 0.1
        target.confirm_alive = lambda: None  # it may well be too slow for that timeout
        found = results(target, runner.choose(role))
    assert len(found) == len(runner.choose(role))
    assert len(verdicts(found, "fail")) > 20


def test_a_responder_that_demands_peer_to_peer_fails_only_for_that():
    with modelled("responder", "no-client-server") as (_, target):
        found = results(target, runner.choose("responder"))
    assert verdicts(found, "fail").keys() == {"client-server", "rtr-flags-ignored"}
    assert len(verdicts(found, "pass")) > 120


def test_there_are_enough_cases_and_each_has_a_name_of_its_own():
    assert min(len(runner.choose(role)) for role in ROLES) >= 80
    assert len({case.title for case in runner.CASES}) == len(runner.CASES)
