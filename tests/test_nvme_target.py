"""What the example target promises about its write cache, and its features."""

import errno
import importlib
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

import iwarp
from tests.interop.storage import EXAMPLES, NQN
from tests.peer import wait_until

# The numbers are written out again here, from the specification.
FLUSH, WRITE, READ, FUA = 0x00, 0x01, 0x02, 1 << 30
SET_FEATURES, GET_FEATURES, FABRICS = 0x09, 0x0A, 0x7F
CC, CSTS = 0x14, 0x1C
ENABLED = 4 << 20 | 6 << 16 | 1
WRITE_CACHE, KEEP_ALIVE_TIMER = 0x06, 0x0F
BLOCK = b"x" * 512


class Stop(Exception):
    pass


class Rig:
    """A target on a thread, and a host. `stable` is what a loss of power would leave."""

    def __init__(self, path):
        self.path, self.stable, self.failures = path, path.read_bytes(), 0
        self.nvme, self.module = map(importlib.import_module, ["nvme", "nvme_host"])

    def fsync(self, fd):
        if self.failures:
            self.failures -= 1
            raise OSError(errno.EIO, "Input/output error")
        self.stable = self.path.read_bytes()

    def admin(self, opcode, *words, nsid=0):
        return self.host._admin.call(self.module.Request(opcode, nsid, words))

    def io(self, opcode, flags=0, data=b""):
        self.queue.call(self.module.Request(opcode, 1, (0, 0, flags), data))

    def configure(self, value):
        self.admin(FABRICS, 0, CC, value)

    def status(self):
        return self.admin(FABRICS, 0, CSTS, nsid=4)

    def refusal(self, call, *arguments):
        with pytest.raises(self.nvme.Failed) as raised:
            call(*arguments)
        return raised.value.status


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    (path := tmp_path / "disk").write_bytes(bytes(512))
    rig = Rig(path)
    monkeypatch.setattr(os, "fsync", rig.fsync)

    def serve():
        with suppress(Stop):
            target.serve_forever()

    def stop(*_):
        raise Stop

    with path.open("r+b") as file:
        target = importlib.import_module("nvme_target").Target(file.fileno(), NQN)
        with target.listen("127.0.0.1", 0) as listener:
            (thread := threading.Thread(target=serve, daemon=True)).start()
            rig.address = listener.address
            with rig.module.Controller(rig.address, NQN) as rig.host:
                [rig.queue] = rig.host.open_queues(1, 4)
                yield rig
            target.on_completion = stop
            hello = rig.nvme.QUEUE_REQUEST.pack(0, 0, 2, 1, 0)
            with iwarp.connect(*rig.address, private_data=hello) as conn:
                conn.send(b"wakes the thread")
                thread.join()
            wait_until(lambda: not target.queues)


PROMISES = {
    "flush": lambda rig: rig.io(FLUSH),
    "forced write": lambda rig: rig.io(WRITE, FUA, BLOCK),
    "forced read": lambda rig: rig.io(READ, FUA, bytearray(512)),
    "shutdown": lambda rig: rig.configure(ENABLED | 1 << 14),
    "abrupt shutdown": lambda rig: rig.configure(ENABLED | 2 << 14),
    "reset": lambda rig: rig.configure(0),
    "cache off": lambda rig: rig.admin(SET_FEATURES, WRITE_CACHE, 0),
}


@pytest.mark.parametrize("promise", PROMISES)
def test_the_answer_follows_the_sync(rig, promise):
    rig.io(WRITE, 0, BLOCK)
    assert rig.stable != BLOCK
    PROMISES[promise](rig)
    assert rig.stable == BLOCK


@pytest.mark.parametrize("promise", PROMISES)
def test_a_failed_sync_is_never_reported_as_done(rig, promise):
    rig.io(WRITE, 0, BLOCK)
    rig.failures = 1
    assert rig.refusal(PROMISES[promise], rig) == 0x6
    assert rig.status() & 0b1110 == 0b0010  # fatal, and no "shutdown complete"


def test_a_flush_that_failed_fails_again(rig):
    rig.failures = 1
    assert [rig.refusal(rig.io, FLUSH) for _ in range(2)] == [0x6, 0x6]


def test_each_write_is_synced_while_the_cache_is_off(rig):
    rig.admin(SET_FEATURES, WRITE_CACHE, 0)
    rig.io(WRITE, 0, BLOCK)
    assert rig.stable == BLOCK


def test_no_write_follows_a_shutdown(rig):
    rig.configure(ENABLED | 1 << 14)
    assert rig.status() == 0b1001
    assert rig.refusal(rig.io, WRITE, 0, BLOCK) == 0xC
    assert rig.path.read_bytes() == bytes(512)


def test_a_reset_ends_the_io_queues_and_restores_the_features(rig):
    rig.admin(SET_FEATURES, WRITE_CACHE, 0)
    rig.configure(0)
    assert rig.status() == 0
    wait_until(lambda: isinstance(rig.queue.conn.error, iwarp.Closed))
    rig.configure(ENABLED)
    assert (rig.status(), rig.admin(GET_FEATURES, WRITE_CACHE)) == (1, 1)
    [rig.queue] = rig.host.open_queues(1, 4)
    rig.io(WRITE, FUA, BLOCK)
    assert rig.stable == BLOCK


def test_the_writes_of_a_host_that_dies_are_synced(rig):
    rig.io(WRITE, 0, BLOCK)
    assert rig.stable != BLOCK
    rig.host._admin.conn.disconnect(abrupt=True)
    wait_until(lambda: rig.stable == BLOCK)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_the_target_syncs_when_it_is_stopped(tmp_path, ending):
    (disk := tmp_path / "disk").write_bytes(bytes(512))
    program = (
        "import os, signal, nvme_target; signal.signal(signal.SIGINT, signal.default_int_handler);"
        " os.fsync = lambda fd: print('synced'); nvme_target.main()"
    )
    command = [sys.executable, "-c", program, disk, NQN, "--port=0"]
    options = {"env": os.environ | {"PYTHONPATH": str(EXAMPLES)}, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as target:
        assert target.stdout.readline().startswith(b"listening")
        target.send_signal(ending)
        assert (target.stdout.read(), target.wait()) == (b"synced\n", 0)


def test_the_keep_alive_timer_is_that_of_the_connect(rig):
    """SPDK's host asks for it while it starts, and sends its Keep Alives by the answer."""
    Request = rig.module.Request
    data = rig.nvme.CONNECT_DATA.pack(bytes(16), 0xFFFF, NQN.encode(), b"nqn.host")
    admin = rig.module.Queue(rig.address, 0, 0, 31, 10)
    with admin.conn:
        admin.call(Request(FABRICS, 1, (0, 31, 10_000), data))
        assert admin.call(Request(GET_FEATURES, 0, (KEEP_ALIVE_TIMER,))) == 10_000


@pytest.mark.parametrize(
    ("feature", "default", "value"),
    [(1, 7, 3), (2, 0, 0), (4, 0xFFFF, 350), (5, 0, 20), (6, 1, 0), (10, 0, 1), (11, 0, 31)],
)
def test_a_feature_keeps_what_is_set(rig, feature, default, value):
    assert rig.admin(GET_FEATURES, feature) == default
    rig.admin(SET_FEATURES, feature, value)
    assert rig.admin(GET_FEATURES, feature) == value


def test_the_two_temperature_thresholds_are_separate(rig):
    rig.admin(SET_FEATURES, 4, 1 << 20 | 273)
    assert [rig.admin(GET_FEATURES, 4, which << 20) for which in (0, 1)] == [0xFFFF, 273]


def test_the_number_of_queues_is_what_was_granted(rig):
    assert rig.admin(GET_FEATURES, 7) == 0x70007


def test_each_wrong_feature_command_has_its_status(rig):
    for *command, status in [
        (GET_FEATURES, 0x7E, 0x2),
        (GET_FEATURES, 2 << 8 | WRITE_CACHE, 0x2),  # its saved value
        (GET_FEATURES, 4, 3 << 16, 0x2),  # a sensor that does not exist
        (SET_FEATURES, 0x7E, 0x2),
        (SET_FEATURES, 1 << 31 | WRITE_CACHE, 0, 0x10D),
        (SET_FEATURES, 2, 1, 0x2),
        (SET_FEATURES, 5, 1 << 16, 0x2),
        (SET_FEATURES, 7, 0xFFFF, 0x2),
    ]:
        assert rig.refusal(rig.admin, *command) == status
    assert rig.admin(GET_FEATURES, WRITE_CACHE) == 1
