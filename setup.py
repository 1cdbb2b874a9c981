"""The C code and the list of packages. The rest of the build is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup

# One wheel serves 3.11 and later, but a free-threaded CPython has no limited API.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")
LINUX = sys.platform == "linux"  # the C engine needs epoll
FLAGS = ["-pthread", "-fvisibility=hidden"] if LINUX else []

native = Extension(
    "iwarp.accel._native",
    sources=sorted(glob("accel/*.c") + glob("accel/engine/*.c") * LINUX),
    depends=sorted(glob("accel/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if LIMITED else [],
    py_limited_api=LIMITED,
    extra_compile_args=FLAGS,
    extra_link_args=FLAGS,
    optional=True,
)
# The library that `iwarp run` preloads. It uses nothing of Python's, and is never imported.
preload = Extension(
    "iwarp._device.preload",
    sources=["iwarp/_device/preload.c"],
    libraries=["dl"],
    py_limited_api=LIMITED,
    extra_compile_args=FLAGS,
    extra_link_args=FLAGS,
    optional=True,
)
# The layers go under `iwarp`, since `mpa`, `ddp` and `accel` belong to others on PyPI. They are
# named here because a checkout may lack their symlinks.
layers = {f"iwarp.{layer}" for layer in ("accel", "mpa", "ddp", "rdmap")}
setup(
    packages=sorted(layers.union(find_packages(include=["iwarp", "iwarp.*"]))),
    ext_modules=[native, preload] if LINUX else [native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED else {},
)
