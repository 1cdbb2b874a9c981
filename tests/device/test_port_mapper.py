"""`iwarp run` asks a mapper, which is a model here, and answers as one. Both use the real port."""

import socket
from contextlib import closing

import pytest

import iwarp
from iwarp._cli.ping import rping
from iwarp._mapper_format import PORT
from tests.device.runner import finish, free_port, is_listening
from tests.mapper import ACCEPT, OWN_HOST, REJECT, REQUEST, Mapper, answer, message
from tests.peer import wait_until

# No result is to depend on how soon the model answers.
PATIENT_IWARP = """
import runpy, iwarp._mapper_query
iwarp._mapper_query.PATIENCE = 60
runpy.run_module("iwarp", run_name="__main__")
"""

each_network = pytest.mark.parametrize(
    "fault", [[], ["--fault", "delay:op=request,seconds=0.01"]], ids=["plain", "faulty"]
)


@each_network
def test_a_program_reaches_the_port_that_the_mapper_gives(runner, fault):
    source, named, peers = "127.0.0.9", free_port(), []

    def serve(conn):
        peers.append(conn.peer[0])
        list(rping.server_rounds(conn, 60))

    with closing(Mapper(OWN_HOST, PORT)) as mapper, iwarp.serve(serve, OWN_HOST) as server:
        mapper.ports[named] = server.address[1]
        line = f"rping -c -I {source} -a {OWN_HOST} -p {named} -C 2 -v -V"
        run = runner.python, "-c", PATIENT_IWARP, "run", "--timeout=60", *fault, "--"
        result = finish(runner.start_plainly(*run, *line.split()))
    assert (result.stdout.count("ping data"), peers) == (2, [source]), result
    assert "never made" not in result.stderr


@each_network
def test_a_programs_listener_is_answered_for(runner, fault):
    port = free_port()
    line = f"rping -s -a {OWN_HOST} -p {port}"
    with (
        runner.start(*line.split(), options=["--port-mapper", "--timeout=60", *fault]) as serving,
        socket.socket(type=socket.SOCK_DGRAM) as sock,
    ):
        try:
            wait_until(lambda: is_listening(port) or serving.poll() is not None)
            with iwarp.connect(OWN_HOST, port, timeout=60, port_mapper=False) as conn:
                sock.settimeout(60)
                for asked, kind in ((port, ACCEPT), (port + 1, REJECT)):
                    sock.sendto(request := message(REQUEST, (OWN_HOST, asked)), (OWN_HOST, PORT))
                    assert sock.recv(4096) == answer(request, kind)
                next(rping.client_rounds(conn, 64, 60))
            serving.terminate()
            assert "Traceback" not in finish(serving).stderr
        finally:
            serving.kill()
