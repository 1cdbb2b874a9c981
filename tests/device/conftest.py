import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def scenarios(runner):
    program = runner.folder / "scenarios"
    source = Path(__file__).with_name("scenarios.c")
    subprocess.run(
        ["gcc", "-O1", source, "-o", program, "-libverbs", "-lrdmacm", "-pthread"], check=True
    )
    return program
