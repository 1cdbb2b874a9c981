"""Stock programs on our device, against the same programs on siw."""

import pytest

from tests.device.programs import PROGRAMS
from tests.device.runner import finish, is_listening
from tests.interop import matrix
from tests.peer import wait_until


@matrix.tools("Stock programs under `iwarp run`")
@pytest.mark.parametrize("name", [name for name, each in PROGRAMS.items() if each.on_siw])
def test_a_program(runner, siw, role, name):
    siw.use_ip(4)  # all that perftest's -R knows
    program, port = PROGRAMS[name], siw.new_port()
    host = siw.address if role == "initiator" else siw.host
    server, client = (call.format(host=host, port=port) for call in program[:2])
    if role == "initiator":
        serving = siw.serve(server, port)
        ours = runner.run(*client.split())
        assert ours.returncode == 0, ours
        program.check("\n".join(serving.finish()), ours.stdout)
        return
    with runner.start(*server.split()) as process:
        try:
            wait_until(lambda: is_listening(port))
            lines = siw.run(client)
            ours = finish(process)
        finally:
            process.kill()
    assert ours.returncode == 0, ours
    program.check(ours.stdout, "\n".join(lines))
