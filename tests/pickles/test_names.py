"""Values and errors go by their public names, and all else by the module that holds its source."""

import inspect
import pickle

import pytest

import iwarp
from iwarp import rdmap
from tests.pickles import values
from tests.test_public_api import modules

SAMPLES = [each for group in values.samples().values() for each in group]
KINDS = {type(each) for each in SAMPLES}
PUBLIC = {getattr(module, name) for module in modules() for name in module.__all__}


def test_a_value_or_error_is_pickled_under_a_public_name():
    kinds = KINDS & PUBLIC | {iwarp.SetupTimeout}
    assert {iwarp.Message, iwarp.Closed, rdmap.Send} < kinds
    assert [kind for kind in kinds if "._" in kind.__module__] == []


def test_every_other_public_class_and_function_shows_its_source():
    """A new value fails here until it has a sample."""
    others = [each for each in PUBLIC - KINDS if inspect.isclass(each) or inspect.isfunction(each)]
    assert iwarp.Connection in others
    for each in others:
        assert "._" in each.__module__, each
        assert f" {each.__name__}" in inspect.getsource(each)


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_whole(value):
    assert values.seen(pickle.loads(pickle.dumps(value))) == values.seen(value)


class Tagged(rdmap.Send):
    __slots__ = ("tag",)


def test_a_subclass_of_a_work_request_keeps_its_own_fields():
    work = Tagged(b"plain")
    work.tag, work.request = 3, "GET /"
    again = pickle.loads(pickle.dumps(work))
    assert (again.tag, again.request, again.length) == (3, "GET /", 5)
