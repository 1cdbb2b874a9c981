"""Fails a test whose relay never made one of its faults, since that test has proved nothing."""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from iwarp._errors import Timeout
from iwarp._pytest.fixtures import factory
from iwarp.testing import Relay

_GRACE = 1.0  # what the test sent last may not have reached the relay yet


class _Watcher:
    """A plugin for the length of one test."""

    def __init__(self) -> None:
        self.relays: list[Relay] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield  # which raises if the test has failed or skipped
        for relay in self.relays:
            for fault in relay.unmade:
                try:
                    relay.wait_for("fault", fault=fault, timeout=_GRACE)
                except Timeout:
                    pytest.fail(f"the relay's fault {fault} was never made", pytrace=False)


def relays(config: pytest.Config, pcap: Path) -> Iterator[Callable[..., Relay]]:
    watcher = _Watcher()

    def make(*arguments: Any, allow_unmade: bool = False, **options: Any) -> Relay:
        relay = Relay(*arguments, **options)
        if not allow_unmade:
            watcher.relays.append(relay)
        return relay

    config.pluginmanager.register(watcher)
    try:
        yield from factory(make, pcap)
    finally:
        config.pluginmanager.unregister(watcher)
