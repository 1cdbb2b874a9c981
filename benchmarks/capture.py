"""Times `iwarp dissect` against `tshark -r` on one capture, and compares their memory.

    uv run python benchmarks/capture.py [--message 65536 | --nvme [MSS]] [--pcapng]

The capture is RDMA Writes with CRCs, in 1,448-octet segments, with an ACK for every second one.
With --nvme it is a recording of the NVMe-oF host and target in examples/storage, which write and
then read 4 KiB at a time. It goes in a temporary folder, which needs room for ten times its size.
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from iwarp.accel import BACKEND
from iwarp.accel._backend import frame
from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, VERSION
from iwarp.mpa import StartupFrame
from iwarp.mpa._framer import mulpdu_for
from iwarp.rdmap._headers import VERSION_BITS, Opcode

MSS = 1448
ROOM = mulpdu_for(MSS, markers=False) - TAGGED.size
SYN, ACK = 0x02, 0x10
ENDS = (bytes([192, 0, 2, 1]), 50000), (bytes([192, 0, 2, 2]), 7471)
TIMESTAMPS = bytes([1, 1, 8, 10]) + bytes(8)

EXAMPLES = Path(__file__).parents[1] / "examples" / "storage"
NQN, IO_SIZE, DISK = "nqn.2026-01.org.example:disk", 4096, 16 << 20
# The example's host, recording until the file is large enough. It prints how many I/Os it made.
HOST = f"""
import functools, os, sys
import iwarp, nvme, nvme_host
path, (port, size, mulpdu) = sys.argv[1], map(int, sys.argv[2:])
iwarp.connect = functools.partial(iwarp.connect, pcap=path, mulpdu=mulpdu)
with nvme_host.Controller(("127.0.0.1", port), {NQN!r}) as disk:
    [queue], count, data = disk.open_queues(1, 32), 0, os.urandom({IO_SIZE})
    while (written := os.path.getsize(path)) < size:
        opcode = nvme.WRITE if written < size / 2 else nvme.READ
        offsets = (n * {IO_SIZE} % {DISK} for n in range(count, count + 256))
        count += sum(1 for _ in queue.run(disk.io(opcode, at, bytearray(data)) for at in offsets))
print(count)
"""
TARGET = """
import functools, sys
import iwarp, nvme_target
iwarp.listen = functools.partial(iwarp.listen, mulpdu=int(sys.argv.pop()))
nvme_target.main()
"""


def segments(message: int) -> Iterator[tuple[int, int, bytes]]:
    """The sender, the TCP flags and the payload of each, without end."""
    yield from [(0, SYN, b""), (1, SYN | ACK, b""), (0, ACK, b"")]
    for side in 0, 1:
        yield side, ACK, StartupFrame(reply=bool(side), revision=1, crc=True).pack()
    header = TAGGED.pack(T_FLAG | L_FLAG | VERSION, VERSION_BITS | Opcode.WRITE, 0x1234, 0)
    fpdus, stream = frame(header, os.urandom(message), ROOM, None, True), bytearray()
    while True:
        while len(stream) < 2 * MSS:
            stream += fpdus
        yield from [(0, ACK, bytes(stream[:MSS])), (0, ACK, bytes(stream[MSS : 2 * MSS]))]
        yield 1, ACK, b""
        del stream[: 2 * MSS]


def write_capture(path: Path, size: int, message: int) -> int:
    """Returns how many whole FPDUs it holds."""
    seq = [0, 0]
    with path.open("wb") as file:
        written = file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1))
        for number, (side, flags, payload) in enumerate(segments(message)):
            if written >= size:
                break
            (source, sport), (sink, dport) = ENDS[side], ENDS[1 - side]
            numbers = seq[side] % 2**32, seq[1 - side] % 2**32
            tcp = struct.pack(">HHIIBBH4x", sport, dport, *numbers, 0x80, flags, 0xFFFF)
            ip = struct.pack(">BxHHHBB2x", 0x45, 52 + len(payload), 0, 0x4000, 64, 6)
            packet = bytes(12) + b"\x08\x00" + ip + source + sink + tcp + TIMESTAMPS + payload
            record = struct.pack("<IIII", *divmod(number, 10**6), len(packet), len(packet))
            written += file.write(record + packet)
            seq[side] += len(payload) + bool(flags & SYN)
    each = len(frame(bytes([T_FLAG]) + bytes(13), bytes(message), ROOM, None, False))
    messages, rest = divmod(seq[0] - 21, each)
    return messages * -(-message // ROOM) + rest // MSS


def record_nvme(path: Path, size: int, mss: int) -> int:
    """Returns how many Reads and Writes it holds."""
    with (disk := path.with_name("disk")).open("wb") as file:
        file.truncate(DISK)
    mulpdu = str(mulpdu_for(mss, markers=False))
    command = [sys.executable, "-c", TARGET, str(disk), NQN, "--port", "0", mulpdu]
    with subprocess.Popen(command, cwd=EXAMPLES, stdout=subprocess.PIPE, text=True) as target:
        try:
            assert target.stdout
            port = target.stdout.readline().rpartition(":")[2]
            command = [sys.executable, "-c", HOST, str(path), port, str(size), mulpdu]
            return int(subprocess.check_output(command, cwd=EXAMPLES))
        finally:
            target.terminate()


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{' '.join(command)} failed with status {child.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 977)


def dissect(path: Path) -> list[str]:
    return [sys.executable, "-m", "iwarp", "dissect", str(path)]


def check_every_crc(path: Path, fpdus: int) -> None:
    with subprocess.Popen([*dissect(path), "--json"], stdout=subprocess.PIPE) as child:
        last = b""
        for last in child.stdout or ():  # noqa: B007
            pass
    checked = json.loads(last)["totals"]["initiator"]["good_crcs"]
    if checked != fpdus:
        sys.exit(f"the capture holds {fpdus} FPDUs, and {checked} CRCs were checked")


def check_every_command(path: Path, commands: int) -> None:
    """Looks in the summary, which is the output that is timed."""
    summary = subprocess.check_output(dissect(path), text=True).replace(",", "")
    found = sum(map(int, re.findall(r"^(?:Read|Write) +(\d+) ", summary, re.MULTILINE)))
    if found != commands:
        sys.exit(f"the capture holds {commands} Reads and Writes, and {found} were decoded")


def prepare(path: Path, megabytes: int, arguments: argparse.Namespace) -> None:
    size = megabytes * 10**6
    count = (
        record_nvme(path, size, arguments.nvme)
        if arguments.nvme
        else write_capture(path, size, arguments.message)
    )
    if arguments.pcapng:
        subprocess.run(["editcap", "-F", "pcapng", path, path.with_suffix(".ng")], check=True)
        path.with_suffix(".ng").replace(path)
    if arguments.nvme:
        check_every_command(path, count)
        print(f"{megabytes} MB, {count:,} I/Os, every command decoded")
    else:
        check_every_crc(path, count)
        print(f"{megabytes} MB, {count:,} FPDUs, every CRC checked")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--message", type=int, default=65536, help="octets in each Write")
    parser.add_argument(
        "--nvme", type=int, nargs="?", const=MSS, metavar="MSS", help="NVMe-oF in place of Writes"
    )
    parser.add_argument("--pcapng", action="store_true")
    parser.add_argument("--runs", type=int, default=3, help="of each; the median is reported")
    parser.add_argument("--longer", type=int, default=10, help="for memory; 0 leaves it out")
    arguments = parser.parse_args()
    if not shutil.which("tshark"):
        sys.exit("this benchmark needs tshark")
    print(f"Python {platform.python_version()}, {BACKEND}, load {os.getloadavg()[0]:.1f}")

    with tempfile.TemporaryDirectory() as folder:
        # As in an installed package, whatever this environment says about bytecode.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder)
        prepare(path := Path(folder, "capture"), arguments.megabytes, arguments)
        commands = {"iwarp dissect": dissect(path), "tshark -r": ["tshark", "-n", "-r", str(path)]}
        runs = [[measure(each) for each in commands.values()] for _ in range(arguments.runs)]
        medians = []
        for name, results in zip(commands, zip(*runs, strict=True), strict=True):
            medians.append(statistics.median(seconds for seconds, _ in results))
            print(f"  {name:<14} {medians[-1]:6.2f} s {max(mb for _, mb in results):6.0f} MB")
        print(f"  {medians[1] / medians[0]:.1f} times as fast")
        if arguments.longer:
            prepare(path, arguments.megabytes * arguments.longer, arguments)
            seconds, megabytes = measure(dissect(path))
            print(f"  {'iwarp dissect':<14} {seconds:6.2f} s {megabytes:6.0f} MB")


if __name__ == "__main__":
    main()
