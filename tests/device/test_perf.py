"""`iwarp perf` against a stock server on a device that, unlike siw, keeps to an IRD of 0."""

from tests.cli.commands import iwarp, records
from tests.device.runner import finish, free_port, is_listening
from tests.peer import wait_until


def test_write_bandwidth_on_several_connections(runner):
    port = free_port()
    with runner.start(*f"ib_write_bw -R -F -q 3 -n 10 -s 4096 -p {port}".split()) as serving:
        try:
            wait_until(lambda: is_listening(port) or serving.poll() is not None)
            line = f"perf write 127.0.0.1:{port} -q 3 --count 10 --size 4096 --json --timeout 60"
            done = iwarp(*line.split())
            assert (done.returncode, done.stderr) == (0, "")
            assert records(done.stdout)[-1]["count"] == 30
            assert finish(serving).returncode == 0
        finally:
            serving.kill()
