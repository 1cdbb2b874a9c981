from contextlib import ExitStack

import pytest

from iwarp.testing import Peer, Relay
from tests.testing.conftest import background, server

__all__ = ["background", "server"]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, server):
    """Starts a relay in front of `server`."""
    return lambda *faults, **options: stack.enter_context(
        Relay(*server.getsockname(), faults=faults, **options)
    )


@pytest.fixture
def join(stack, server, background):
    """Two scripted peers, which are models, that have shaken hands through a relay."""

    def join(relay, **options):
        options = {"rtr": "write"} | options
        initiator = stack.enter_context(Peer.connect(*relay.address))
        shaking = background(initiator.handshake, **options)
        responder = stack.enter_context(Peer.accept(server))
        responder.handshake(**options)
        shaking.result()
        return initiator, responder

    return join
