"""`--siw-ssh`, through OpenSSH's client to a dropbear server in the guest."""

import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.interop.machine import GUEST6
from tests.interop.namespace import TIED

FOLDER = Path(__file__).parent
PASSING = [
    "test_ping.py::test_every_default[responder]",
    "test_settings.py::test_link[6-1500-crc-initiator]",
    "test_terminates.py::test_we_refuse_an_operation[read-stag-responder]",  # reads the log
    "test_killed_peers.py::test_siws_process_is_killed[idle-initiator]",
]
SKIPPED = {
    "test_settings.py::test_crc_refused[initiator]": "to set siw's mpa_crc_strict",
    "test_settings.py::test_link[4-9000-crc-initiator]": "an MTU of 9000, and the link's is 1500",
    "test_ping.py::test_client_with_send_rtr_alone_leaves_siw_standing[0]": "crash the kernel",
}


def run_pytest(*arguments):
    command = [*TIED, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=FOLDER, **output)


@contextmanager
def ssh_to(siw, folder):
    """Yields an ssh command. Its keys are new, and both ends see no others."""
    key, port = folder / "key", 2022  # not one that the inner run will want
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    made = siw.run("mkdir -p /run/ssh && cd /run/ssh && rm -f * && dropbearkey -t ed25519 -f host")
    host_key = next(line for line in made if line.startswith("ssh-ed25519 "))
    (folder / "hosts").write_text(f"[{siw.address}]:{port} {host_key}\n")
    server = [
        "mount -t tmpfs -o mode=700 home /root",
        "mount -t tmpfs tmp /tmp",
        "mkdir /root/.ssh",
        f"echo {shlex.quote(key.with_suffix('.pub').read_text())} >/root/.ssh/authorized_keys",
        f"exec dropbear -F -E -s -r /run/ssh/host -P /run/ssh/pid -p {siw.address}:{port}",
    ]
    siw.serve(f"unshare --mount sh -c {shlex.quote(' && '.join(server))}", port)

    options = f"UserKnownHostsFile={folder}/hosts", "IdentitiesOnly=yes", "BatchMode=yes"
    ssh = ["ssh", "-F", "none", "-i", str(key), "-p", str(port), "-S", f"{folder}/shared"]
    ssh += [*(f"-o{option}" for option in options), f"root@{siw.address}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*TIED, "ssh", "-M", *ssh[1:], "echo up; cat"], **pipes) as master:
        try:
            assert master.stdout.readline() == b"up\n"
            yield shlex.join(ssh)
        finally:
            master.kill()


def test_the_matrix_runs_over_ssh(emulated, siw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ssh")  # short enough for a socket's name
    with ssh_to(siw, folder) as ssh:
        options = f"--siw-ssh={ssh}", f"--siw-address={GUEST6}", f"--junitxml={folder}/xml"
        done = run_pytest(*options, f"--siw-address={siw.address}", *PASSING, *SKIPPED)
        unfit = run_pytest(f"--siw-ssh={ssh}", "--siw-address=127.0.0.1", PASSING[0])
    assert "127.0.0.1 is on no link of its that has an RDMA device" in unfit.stdout
    assert f"{len(PASSING)} passed, {len(SKIPPED)} skipped" in done.stdout, done.stdout
    assert (done.returncode, "the siw matrix" in done.stdout) == (0, True)
    reasons = [each.get("message") for each in ElementTree.parse(folder / "xml").iter("skipped")]
    assert all(words in reason for words, reason in zip(SKIPPED.values(), reasons, strict=True))
    # The run left the machine's log as it was.
    assert siw.kernel_log() == ["siw: got TERMINATE. layer 1, type 0, code 0"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--siw-ssh=sh -c 'echo denied >&2'"], "gave no quiet shell: denied"),
        (["--siw", "--siw-ssh=false"], "not both"),
        (["--siw-address=192.0.2.2"], "needs --siw-ssh"),
        (["--siw", "-n2"], "without -n"),
    ],
)
def test_a_wrong_call_names_its_cause(options, words):
    done = run_pytest(*options, "test_flush.py")
    assert (done.returncode, words in done.stdout) == (pytest.ExitCode.USAGE_ERROR, True), (
        done.stdout
    )
