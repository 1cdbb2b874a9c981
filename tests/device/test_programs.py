"""Stock programs, each pair on two of our devices. REPEAT=50 runs each pair that many times."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.device.programs import PROGRAMS
from tests.device.runner import free_port
from tests.interop.namespace import Namespace

REPEAT = int(os.environ.get("REPEAT", 1))
OWN_HOST = "192.0.2.1"

pytestmark = pytest.mark.timeout(120 * REPEAT)


def meet(runner, name, host, **how):
    program = PROGRAMS[name]
    for _ in range(REPEAT):
        port = free_port()
        calls = (call.format(host=host, port=port) for call in program[:2])
        served, asked = runner.pair(*calls, port, **how)
        assert served.returncode == 0, served
        program.check(served.stdout, asked.stdout)
        assert "Traceback" not in served.stderr + asked.stderr


@pytest.fixture
def own_host(runner):
    """libfabric ignores a device on a machine that has only a loopback address."""
    with closing(Namespace()) as namespace, namespace.entered():
        for change in ("link add v0 type veth peer v1", f"address add {OWN_HOST}/24 dev v0"):
            subprocess.run(["ip", *change.split()], check=True)
        for link in ("lo", "v0", "v1"):
            subprocess.run(["ip", "link", "set", link, "up"], check=True)
        yield OWN_HOST


@pytest.fixture(scope="session")
def newest(runner):
    """The environment for conda-forge's rdma-core, which is far newer than Debian's."""
    prefix = runner.folder / "conda"
    create = "micromamba create --quiet --yes --always-copy --override-channels -c conda-forge -p"
    subprocess.run([*create.split(), prefix, "rdma-core"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)
    return {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}


def test_ibv_devinfo(runner):
    result = runner.run("ibv_devinfo", "-v")
    words = " ".join(result.stdout.split())
    assert (result.returncode, result.stderr, words.count("hca_id")) == (0, "", 1)
    for fact in ("transport: iWARP", "PORT_ACTIVE", "atomic_cap: ATOMIC_HCA"):
        assert fact in words


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"fi_pingpong"}))
def test_a_program(runner, name):
    meet(runner, name, "127.0.0.1")


def test_rping_over_ipv6(runner):
    meet(runner, "rping", "::1")


def test_fi_pingpong(runner, own_host):
    meet(runner, "fi_pingpong", own_host)


def test_queue_pairs_on_another_address(runner, own_host):
    meet(runner, "ibv_rc_pingpong", own_host, options=["--address", own_host])


@pytest.mark.timeout(600 * REPEAT)
@pytest.mark.parametrize(
    "name", ["rping", "ucmatose", "rdma_server", "ibv_rc_pingpong -e", "ibv_srq_pingpong"]
)
def test_the_newest_rdma_core(runner, newest, name):
    program = PROGRAMS[name].server.split()[0]
    assert Path(newest["PATH"].partition(":")[0], program).exists()
    meet(runner, name, "127.0.0.1", env=newest)
