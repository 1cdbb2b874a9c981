import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from iwarp.accel import _backend

SHOW = "import iwarp; print(iwarp.accel.BACKEND, iwarp.accel.crc32c(b'123456789'))"
WITHOUT_EXTENSION = "import sys; sys.modules['iwarp.accel._native'] = None; " + SHOW
CHECK = str(0xE3069283)


def run(code, wanted=""):
    environment = {**os.environ, "IWARP_ACCEL": wanted}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    return done.stdout.decode().split(), done.stderr.decode()


def test_the_twin_can_be_chosen():
    assert run(SHOW, "python") == (["python", CHECK], "")


def test_falling_back_to_the_twin_warns():
    printed, warned = run(WITHOUT_EXTENSION)
    assert printed == ["python", CHECK]
    assert "C extension did not load" in warned
    assert "circular" not in warned


def test_choosing_the_twin_needs_no_extension_and_no_warning():
    assert run(WITHOUT_EXTENSION, "python") == (["python", CHECK], "")


def test_an_unknown_backend_warns():
    printed, warned = run(SHOW, "fortran")
    assert printed[1] == CHECK
    assert "RuntimeWarning" in warned


@pytest.mark.parametrize("wanted", ["", "c", "c-tables", "fortran"])
def test_the_fastest_kernel_is_used_unless_another_is_named(monkeypatch, recwarn, wanted):
    used = []
    native = SimpleNamespace(kernels=lambda: ["quick", "tables"], use=used.append)
    monkeypatch.setitem(sys.modules, "iwarp.accel._native", native)
    kernel = "tables" if wanted == "c-tables" else "quick"
    assert (_backend._choose(wanted), used) == (f"c-{kernel}", [kernel])
    ignored = "IWARP_ACCEL='fortran' is ignored: the backends here are c-quick, c-tables, python"
    assert [str(each.message) for each in recwarn] == [ignored] * (wanted == "fortran")


def test_a_missing_extension_warns_only_if_it_was_wanted(monkeypatch):
    monkeypatch.setitem(sys.modules, "iwarp.accel._native", None)
    assert _backend._choose("python") == "python"
    with pytest.warns(RuntimeWarning, match="Reinstall with a C compiler"):
        assert _backend._choose("c") == "python"
