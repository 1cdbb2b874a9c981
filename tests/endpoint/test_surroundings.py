"""Link-local addresses, and green threads."""

import importlib.util
import shutil
import socket
import subprocess
import sys
import types

import pytest

import iwarp
from tests.endpoint.delivering import Program

LINK_LOCAL = """
import asyncio, iwarp, iwarp.aio, iwarp.testing
def tell(conn):
    conn.send(f"{conn.address[0]} {conn.peer[0]}".encode())
with iwarp.serve(tell, "fe80::1%lo", 0) as server:
    with iwarp.testing.Relay(*server.address, listen=("fe80::1%lo", 0)) as relay:
        with iwarp.connect(*relay.address) as conn:
            print(conn.address[0], conn.peer[0], conn.recv(20).data.decode())
async def main():
    async with iwarp.aio.listen("fe80::1%lo", 0) as listener:
        async with iwarp.aio.connect(*listener.address, wait=False):
            request = await listener.next_request(20)
            async with request.accept() as conn:
                print(request.peer[0], conn.address[0], conn.peer[0])
asyncio.run(main())
"""


def in_a_namespace():
    """What to put before a command, for a network that has only a link-local loopback."""
    script = 'ip link set lo up && ip address add fe80::1/64 dev lo nodad && exec "$@"'
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        prefix = ["unshare", flags, "sh", "-c", script, "-"]
        if not subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return prefix
    pytest.skip("cannot make a network namespace with IPv6")


def test_addresses_keep_their_ipv6_scope():
    status, output, errors = Program(LINK_LOCAL, under=in_a_namespace()).result()
    assert (status, output.split()) == (0, ["fe80::1%lo"] * 7), errors


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_a_model_of_green_threads_is_refused_once_it_has_patched(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, types.ModuleType(library))
    iwarp.listen().close()
    green = type("socket", (socket.socket,), {"__module__": f"{library}.socket"})
    monkeypatch.setattr(socket, "socket", green)
    for call in iwarp.Connection, iwarp.CompletionQueue, iwarp.listen, lambda: iwarp.serve(print):
        with pytest.raises(RuntimeError, match=f"once {library} has patched"):
            call()


@pytest.mark.skipif(not importlib.util.find_spec("gevent"), reason="gevent is not installed")
@pytest.mark.parametrize("first", ["pass", "import iwarp; iwarp.listen().close()"])
def test_gevent_is_refused_by_name(first):
    program = f"{first}\nimport gevent.monkey; gevent.monkey.patch_all()\nimport iwarp\n"
    status, _, errors = Program(program + "iwarp.serve(print)").result()
    assert status == 1
    assert "RuntimeError: iwarp cannot work once gevent has patched" in errors
