"""Each fuzzer's checks hold for its seeds. This needs neither atheris nor a sanitizer."""

import importlib

import pytest

from tests.fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds(name):
    if name in ("framing", "engines"):
        pytest.importorskip("iwarp.accel._native")
    target = importlib.import_module(f"tests.fuzz.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        assert len(seed) <= target.MAX_LENGTH
        target.check(seed)
