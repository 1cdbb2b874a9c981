"""iwarp's pytest fixtures, which docs/pytest.md explains.

pytest imports this in every project that has iwarp installed. So it stands outside the package,
and imports iwarp only when a test asks for a fixture.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from iwarp import Connection
    from iwarp.testing import Peer, Relay


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "keep the recordings of failed tests here (default: in pytest's temporary folder)"
    parser.getgroup("iwarp").addoption("--iwarp-recordings", metavar="FOLDER", help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = "iwarp_check(*options): options of `iwarp check`, for a test that uses iwarp_case"
    config.addinivalue_line("markers", text)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "iwarp_case" in metafunc.fixturenames:
        from iwarp._pytest import cases

        cases.parametrize(metafunc)


@pytest.fixture
def iwarp_case(request: pytest.FixtureRequest, iwarp_pcap: Path) -> Callable[..., None]:
    """Runs one case of `iwarp check` on a host and a port, or on the clients of a socket.

    The test is repeated for each case. The marker `iwarp_check` takes the command's options.
    """
    suite, case = request.param
    return partial(suite.run, case, iwarp_pcap)


@pytest.fixture
def iwarp_pcap(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The test's recording, for the option `pcap`. It is kept and explained if the test fails."""
    from iwarp._pytest import recordings

    return recordings.begin(request, tmp_path_factory)


@pytest.fixture
def iwarp_options() -> dict[str, Any]:
    """The options of both ends of `iwarp_pair`. Override or parametrize it to set some."""
    return {}


@pytest.fixture
def iwarp_pair(
    iwarp_options: dict[str, Any], iwarp_pcap: Path
) -> Iterator[tuple[Connection, Connection]]:
    """Two connections that are connected on loopback: the initiator, and then the responder."""
    from iwarp._pytest import fixtures

    yield from fixtures.pair(iwarp_options, iwarp_pcap)


@pytest.fixture
def iwarp_peer(iwarp_pcap: Path) -> Iterator[Callable[..., Peer]]:
    """Makes scripted peers: an initiator from a host and a port, a responder from a socket."""
    from iwarp._pytest import fixtures

    yield from fixtures.factory(fixtures.peer, iwarp_pcap)


@pytest.fixture
def iwarp_relay(pytestconfig: pytest.Config, iwarp_pcap: Path) -> Iterator[Callable[..., Relay]]:
    """Makes relays, from the arguments of `iwarp.testing.Relay`. Each fault must be made."""
    from iwarp._pytest.relays import relays

    yield from relays(pytestconfig, iwarp_pcap)
