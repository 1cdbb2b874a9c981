"""Instrumented builds of the extension, and how a process comes to use one."""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAME = "iwarp.accel._native"
FLAGS = "-g", "-shared", "-fPIC", "-pthread"
if not sysconfig.get_config_var("Py_GIL_DISABLED"):
    FLAGS += ("-DPy_LIMITED_API=0x030B0000",)  # as in setup.py
# failures.c stands between the extension and these.
WRAPPED = (
    *("malloc", "calloc", "realloc", "epoll_create1", "epoll_ctl", "timerfd_create", "eventfd"),
    *("pthread_create", "setsockopt", "ioctl", "recv", "poll", "sched_yield", "place"),
)
FLAGS += tuple(f"-Wl,--wrap={name}" for name in WRAPPED)


def build(folder, compiler, *flags):
    library = Path(folder) / "_native.abi3.so"
    sources = [*sorted((ROOT / "accel").rglob("*.c")), Path(__file__).with_name("failures.c")]
    include = f"-I{sysconfig.get_path('include')}"
    command = [compiler, *FLAGS, *flags, include, *sources, "-o", library]
    subprocess.run(command, check=True)
    return library


def load(library):
    """To be called before anything imports iwarp."""
    assert "iwarp" not in sys.modules
    spec = importlib.util.spec_from_file_location(NAME, library)
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])


def assert_in_use(library):
    from iwarp.mpa import _deframer

    used = getattr(_deframer.scan, "__self__", None)
    assert getattr(used, "__file__", None) == str(library), f"iwarp does not use {library}"
