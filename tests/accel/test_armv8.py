"""The ARMv8 kernel, cross-compiled and run under emulation."""

import random
import subprocess
from pathlib import Path

from tests import wire
from tests.programs import require

HERE = Path(__file__).parent
SOURCE = HERE.parent.parent / "accel"


def test_against_crcmod(tmp_path):
    compiler, emulator = require("aarch64-linux-gnu-gcc"), require("qemu-aarch64")
    program, data = tmp_path / "sums", random.Random(8).randbytes(70_000)
    flags = ["-O2", "-Wall", "-Werror", "-static", f"-I{SOURCE}", "-o", program]
    subprocess.run([compiler, *flags, HERE / "sums.c", SOURCE / "crc32c.c"], check=True)
    lengths = [*range(300), 1448, 4095, 65536]
    command = [emulator, program, *map(str, lengths)]
    output = subprocess.run(command, input=data, capture_output=True, check=True).stdout
    chosen, *lines = output.decode().splitlines()
    assert chosen == "armv8"
    assert len(lines) == 2 * 16 * len(lengths)
    for line in lines:
        start, size, summed, copied, same = map(int, line.split()[1:])
        expected = wire.crc32c(data[start : start + size])
        assert (summed, copied, same) == (expected, expected, 1), line
