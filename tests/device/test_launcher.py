"""`iwarp run` as a command: what passes through, how long the device lives, and what it says."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.device.programs import PROGRAMS
from tests.device.runner import finish, free_port, is_listening, listening
from tests.peer import wait_until


def leftovers(runner):
    return list(runner.folder.glob("iwarp-run-*"))


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    try:
        return status.read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def supervisor_of(root):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(f"{root}/dev/infiniband/uverbs0")
        launcher = int.from_bytes(
            sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), sys.byteorder
        )
    call = Path(f"/proc/{launcher}/cmdline").read_bytes()
    home = Path(f"/proc/{launcher}/cwd").resolve()
    others = {int(path.name) for path in Path("/proc").glob("[0-9]*")} - {launcher}
    [pid] = [pid for pid in others if _is_like(pid, call, home)]
    return pid


def _is_like(pid, call, home):
    try:
        return (
            Path(f"/proc/{pid}/cmdline").read_bytes() == call
            and Path(f"/proc/{pid}/cwd").resolve() == home
        )
    except OSError:
        return False


# What passes through


def test_streams_arguments_and_status(runner):
    script = 'cat; echo "$1|$2" >&2; exit 7'
    result = runner.run("sh", "-c", script, "sh", "--pcap", "a b", input="in")
    assert (result.returncode, result.stdout, result.stderr) == (7, "in", "--pcap|a b\n")
    assert not leftovers(runner)


def test_the_program_starts_as_it_would_have(runner):
    script = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; umask; ulimit -n"
    assert (
        runner.run("sh", "-c", script).stdout
        == finish(runner.start_plainly("sh", "-c", script)).stdout
    )


def test_pythons_own_locale_is_not_passed_on(runner):
    line = "env", "-u", "LC_ALL", "-u", "LC_CTYPE", "LANG=C", runner.python, "-m", "iwarp", "run"
    result = finish(runner.start_plainly(*line, "sh", "-c", "echo $LANG $LC_CTYPE"))
    assert result.stdout == "C\n"


def test_an_earlier_preload_stays(runner):
    result = runner.run("sh", "-c", "echo $LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
    assert result.stdout.startswith("libm.so.6 /")


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_reaches_the_program(runner, name):
    script = f"trap 'echo got; exit 3' {name}; echo ready; while :; do sleep 0.02; done"
    process = runner.start("sh", "-c", script)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    result = finish(process)
    assert (result.returncode, result.stdout, result.stderr) == (3, "got\n", "")


def test_ctrl_c_reaches_the_program_once(runner):
    master, terminal = pty.openpty()
    script = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('ready', flush=True);"
        "print(signal.sigwaitinfo([2]).si_pid, signal.sigtimedwait([2], 0.3))"
    )
    line = "setsid", "--ctty", runner.python, "-m", "iwarp", "run", runner.python, "-c", script
    process = runner.start_plainly(*line, stdin=terminal)
    try:
        assert process.stdout.readline() == "ready\n"
        os.write(master, b"\x03")
        assert finish(process).stdout == "0 None\n"  # it came from the kernel, and no other did
    finally:
        os.close(master)
        os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL, signal.SIGINT, signal.SIGPIPE])
def test_it_dies_as_the_program_did(runner, number):
    result = runner.run("sh", "-c", f"ulimit -c 0; kill -{number:d} $$")
    assert (result.returncode, result.stderr) == (-number, "")


def test_killing_it_kills_the_program_and_ends_the_device(runner):
    process = runner.start("sh", "-c", "echo $$; exec sleep 100")
    program = int(process.stdout.readline())
    process.kill()
    finish(process)
    wait_until(lambda: not is_running(program) and not leftovers(runner))


# The device's life


def test_descendants_share_one_device(runner):
    rping, port = PROGRAMS["rping"], free_port()
    server, client = (call.format(host="127.0.0.1", port=port) for call in rping[:2])
    process = runner.start("sh", "-c", f"{server} >server.txt & read line; {client}; wait")
    wait_until(lambda: is_listening(port))
    result = finish(process, "\n")
    rping.check((runner.folder / "server.txt").read_text(), result.stdout)


def test_the_device_outlives_the_program_for_a_daemon(runner, scenarios):
    reader, writer = os.pipe()
    process = runner.start(scenarios, "become_a_daemon", stdin=reader)
    os.close(reader)
    assert process.wait(60) == 0
    assert leftovers(runner)
    os.close(writer)
    assert finish(process).stdout == "it worked\n"
    wait_until(lambda: not leftovers(runner))


@pytest.mark.parametrize("host", [(), ("127.0.0.1",)], ids=["direct", "cm"])
def test_an_idle_device_sleeps_and_listens_only_on_loopback(runner, scenarios, host):
    def wake_ups():
        return [
            line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "ctxt" in line
        ]

    def is_asleep():
        before = wake_ups()
        subprocess.run(["sleep", "1"], check=True)
        return wake_ups() == before

    process = runner.start(scenarios, "stay", *host)
    pid = supervisor_of(process.stdout.readline().strip())
    wait_until(is_asleep)
    inodes = {path.readlink().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    assert [host for host, _, inode in listening() if f"socket:[{inode}]" in inodes] == ["0100007F"]
    assert finish(process, "\n").returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_other_users_cannot_reach_the_supervisor(runner, scenarios):
    process = runner.start(scenarios, "stay")
    root = Path(process.stdout.readline().strip())
    assert root.stat().st_mode & 0o777 == 0o700
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:  # root gets past the folder
        sock.settimeout(60)
        sock.connect(str(root / "dev/infiniband/rdma_cm"))
        assert sock.recv(1) == b""
    assert finish(process, "\n").returncode == 0


def test_a_long_folder_with_spaces(runner, scenarios):
    folder = runner.folder / ("a long name " * 12)
    assert finish(runner.start_plainly("mkdir", folder)).returncode == 0
    result = runner.run(scenarios, "transfers", env={"TMPDIR": str(folder)})
    assert (result.returncode, result.stderr, list(folder.iterdir())) == (0, "", [])


def test_a_program_with_address_sanitizer(runner):
    program, source = runner.folder / "sanitized", Path(__file__).with_name("scenarios.c")
    flags = "-fsanitize=address -libverbs -lrdmacm -pthread"
    subprocess.run(["gcc", source, "-o", program, *flags.split()], check=True)
    result = runner.run(program, "transfers", "127.0.0.1", env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (result.returncode, result.stderr) == (0, "")


# Debugging


def dissect(path):
    command = [sys.executable, "-m", "iwarp", "dissect", "--json", path]
    return [
        json.loads(line)
        for line in subprocess.run(command, capture_output=True, check=False).stdout.splitlines()
    ]


def test_a_recording_is_whole_when_the_command_returns(runner, scenarios):
    options = ["--pcap", "atomics.pcap", "--markers", "--rtr", "read"]
    assert runner.run(scenarios, "atomics", "127.0.0.1", options=options).returncode == 0
    [connection] = [
        each for each in dissect(runner.folder / "atomics.pcap") if each["type"] == "connection"
    ]
    assert connection["rtr"] == "read"
    tshark = [
        "tshark",
        "-r",
        runner.folder / "atomics.pcap",
        "-Y",
        "iwarp_mpa.req",
        "-Tfields",
        "-eiwarp_mpa.marker_flag",
    ]
    assert subprocess.run(tshark, capture_output=True, text=True, check=True).stdout.split() in (
        ["1"],
        ["True"],
    )


@pytest.mark.parametrize("side", ["server", "client"])
def test_a_fault(runner, side):
    port, faults = free_port(), ["--fault", "bad-crc:op=write,nth=3", "--fault", "drop:op=atomic"]
    server, client = (
        call.format(host="127.0.0.1", port=port).split() for call in PROGRAMS["rping"][:2]
    )
    serving = runner.start(*server, options=faults * (side == "server"))
    wait_until(lambda: is_listening(port))
    asked = runner.run(*client, options=faults * (side == "client"))
    serving.terminate()
    said = {"server": finish(serving).stderr, "client": asked.stderr}
    assert 1 <= asked.stdout.count("ping data") < 3
    assert "we terminated the connection with CRC error" in said["client"]
    assert "iwarp: connection 1: " in said[side]
    assert "iwarp: the fault drop:op=atomic was never made" in said[side]


@pytest.mark.parametrize("host", [(), ("127.0.0.1",)], ids=["direct", "cm"])
def test_a_connection_within_the_device_gets_its_fault_once(runner, scenarios, host):
    options = ["--fault", "delay:op=atomic,seconds=0.01", "--pcap", "delays.pcap"]
    result = runner.run(scenarios, "atomics", *host, options=options)
    assert (result.returncode, len(result.stderr.splitlines())) == (0, 3), result.stderr


# Advice


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("", 2, "name a program to run"),
        ("-- no-such-program", 127, "cannot run no-such-program: No such file"),
        ("-- /etc/passwd", 126, "cannot run /etc/passwd: Permission denied"),
        ("--address example true", 2, "--address must be an IP address"),
        ("--address 0.0.0.0 true", 2, "one that a peer can connect to"),
        ("--address 203.0.113.77 true", 2, "cannot use the address 203.0.113.77"),
        ("--fault explode true", 2, "explode"),
        ("--rtr all true", 2, "all"),
        ("--ird 129 true", 2, "--ird must be from 0 to 128"),
        ("--pcap /no/such.pcap true", 2, "/no/such.pcap"),
    ],
)
def test_a_wrong_call(runner, line, status, said):
    result = finish(runner.start_plainly(runner.python, "-m", "iwarp", "run", *line.split()))
    [complaint] = result.stderr.splitlines()
    assert (result.returncode, said in complaint, leftovers(runner)) == (status, True, [])


def test_a_static_program(runner):
    program = runner.folder / "static"
    subprocess.run(
        ["gcc", "-static", "-xc", "-", "-o", program], input=b"int main(){return 4;}", check=True
    )
    result = runner.run(program)
    assert (result.returncode, "is linked statically" in result.stderr) == (4, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a mount namespace")
def test_no_provider(runner):
    hidden = 'mount -t tmpfs none /etc/libibverbs.d && exec "$@"'
    line = runner.python, "-m", "iwarp", "run", "ibv_devices"
    as_root = {"user": 0, "group": 0}
    result = finish(
        runner.start_plainly("unshare", "--mount", "sh", "-c", hidden, "sh", *line, **as_root)
    )
    assert "install rdma-core's rxe provider" in result.stderr


@pytest.mark.skipif(
    os.geteuid() != 0, reason="needs the copy of the package that root's tests make"
)
def test_no_library(runner):
    site = runner.folder / "without"
    shutil.copytree(runner.folder / "site", site, ignore=shutil.ignore_patterns("preload.*"))
    result = runner.run("true", env={"PYTHONPATH": str(site)})
    assert (result.returncode, "install a C compiler" in result.stderr) == (2, True)
