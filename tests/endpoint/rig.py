"""Sets connections up for a test, and takes them all down again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import iwarp
from tests import wire
from tests.peer import Peer, PeerListener, wait_until


class Rig:
    def __init__(self, api, stack):
        self.api, self._stack = api, stack
        self.later = stack.enter_context(ThreadPoolExecutor(32)).submit

    def keep(self, thing):
        self._stack.callback(self._dispose, thing)
        return thing

    @staticmethod
    def _dispose(thing):
        if hasattr(thing, "disconnect"):
            thing.disconnect(abrupt=True)
        with contextlib.suppress(iwarp.Error):
            thing.close()

    def listen(self, *address, **options):
        return self.keep(self.api.listen(*address, **options))

    def connect_to(self, listener, accepting=None, **options):
        accepted = self.later(lambda: listener.next_request(20).accept(**accepting or {}))
        return self.keep(self.api.connect(*listener.address, **options)), self.keep(
            accepted.result()
        )

    def pair(self, server=None, **client):
        """A client and a server, with their options."""
        with self.api.listen() as listener:
            return self.connect_to(listener, server, **client)

    def scripted_listener(self):
        return self.keep(PeerListener())

    def scripted_client(self, listener, request=None):
        peer = self.keep(Peer.connect(listener.address))
        peer.raw(wire.request() if request is None else request)
        return peer

    def against_model(self, *, silent=False, **options):
        """A responder of ours, and a scripted initiator that has sent its first FPDU."""
        with self.api.listen() as listener:
            peer = self.scripted_client(listener)
            conn = self.keep(listener.next_request(20).accept(**options))
        peer.startup()
        if not silent:
            peer.send(wire.write(1, 0))
            wait_until(lambda: conn.counters.fpdus_received)
        return conn, peer
