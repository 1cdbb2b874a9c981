"""Installs the last commit as users do, outside the checkout, and runs it as an ordinary user.

It needs a package index, so it runs only with `--install`.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pytest

from tests.programs import require
from tests.test_pytest_plugin import IMPORTS_FIRST

ROOT = Path(__file__).parent.parent
NOBODY = 65534
# The wheel must serve each Python that has a GIL. A git URL is built as an sdist is.
CASES = [
    *((version, "wheel") for version in ("3.11", "3.12", "3.13", "3.14")),
    *((version, "sdist") for version in ("3.11", "3.12", "3.13", "3.14", "3.14t")),
    *((version, "git") for version in ("3.11", "3.14t")),
]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def outside(request):
    """A folder that every user can read, as pytest's own are not."""
    if not request.config.getoption("--install"):
        pytest.skip("needs --install")
    with tempfile.TemporaryDirectory(prefix="iwarp-install-") as folder:
        os.chmod(folder, 0o755)
        call(require("uv"), "venv", "--seed", "--python", sys.executable, Path(folder, "tools"))
        yield Path(folder)


@pytest.fixture(scope="module")
def sources(outside):
    call(require("git"), "clone", "--quiet", ROOT, clone := outside / "clone")
    call(require("uv"), "build", "--quiet", "--out-dir", outside / "dist", clone)
    [sdist], [wheel] = (outside / "dist").glob("*.tar.gz"), (outside / "dist").glob("*.whl")
    return {"sdist": sdist, "wheel": wheel, "git": f"git+{clone.as_uri()}"}


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    fetched = Path.home().glob(f".cache/iwarp/pythons/{version}/bin/python")  # by .ci/pythons
    others = shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")
    # A free-threaded build also goes by the name without the t.
    question = f"import sys, venv; assert ('t' in sys.abiflags) == {'t' in version}"
    question += "; print(sys.base_prefix)"
    for each in [*fetched, *others]:
        asked = each and subprocess.run([each, "-c", question], capture_output=True, text=True)
        if asked and asked.returncode == 0:
            return Path(asked.stdout.strip())
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Python {version} is not installed")


@cache
def reachable(prefix, outside):
    """An interpreter in root's home is closed to other users, so they are given a copy."""
    if os.geteuid() or all(folder.stat().st_mode & 0o001 for folder in (prefix, *prefix.parents)):
        return prefix
    unneeded = shutil.ignore_patterns("site-packages", "test", "idlelib", "*.a", "*.opt-?.pyc")
    return shutil.copytree(prefix, outside / prefix.name, symlinks=True, ignore=unneeded)


class Environment:
    def __init__(self, outside, version):
        prefix = reachable(find_python(version), outside)
        self.home = Path(tempfile.mkdtemp(dir=outside))
        self.home.chmod(0o755)
        self._variables = (
            {"LD_LIBRARY_PATH": str(prefix / "lib")} if outside in prefix.parents else {}
        )
        self._python = prefix / "bin" / f"python{version}"

    def install(self, *sources, **variables):
        env = os.environ | self._variables | variables
        call(self._python, "-m", "venv", "--without-pip", self.home, env=env)
        pip = self.home.parent / "tools" / "bin" / "pip", "--python", self.home / "bin" / "python"
        call(*pip, "install", "--no-cache-dir", "--no-compile", *sources, env=env, cwd=self.home)

    def iwarp(self, *arguments):
        user = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        return self.run("iwarp", *arguments, **user)

    def run(self, program, *arguments, **user):
        return subprocess.run(
            [self.home / "bin" / program, *arguments],
            capture_output=True,
            text=True,
            cwd=self.home,
            env=self._variables,
            **user,
        )

    def demo(self):
        """Returns what it said on standard error."""
        done = self.iwarp("demo", "--json")
        assert done.returncode == 0, done.stderr
        ops = {json.loads(line).get("op") for line in done.stdout.splitlines()}
        assert ops >= {"send", "write", "read_request", "read_response"}
        assert "read it back" in self.iwarp("demo").stdout
        return done.stderr


@pytest.mark.parametrize(("version", "kind"), CASES)
def test_the_demo_runs_on_the_extension(outside, sources, version, kind):
    environment = Environment(outside, version)
    environment.install(sources[kind])
    assert environment.demo() == ""  # an extension that turned the GIL on would have warned
    assert "(backend: c-" in environment.iwarp("--version").stdout


def test_with_no_compiler_no_symlinks_and_no_extra(outside, sources):
    environment = Environment(outside, "{}.{}".format(*sys.version_info))
    git = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.symlinks", "GIT_CONFIG_VALUE_0": "no"}
    environment.install(sources["git"], CC="/no/such/compiler", **git)
    assert "Reinstall with a C compiler" in environment.demo()
    assert "(backend: python)" in environment.iwarp("--version").stdout

    capture = shutil.copy(min(ROOT.glob("pcaps/*.pcap")), environment.home)
    os.chmod(capture, 0o644)
    done = environment.iwarp("dissect", capture)
    assert (done.returncode, "Connection 1: " in done.stdout) == (0, True)


def test_pytest_finds_the_plugin_which_records_and_explains_with_no_extra(outside, sources):
    environment = Environment(outside, "{}.{}".format(*sys.version_info))
    environment.install(sources["wheel"], "pytest")
    test = "def test_it(iwarp_pair):\n    iwarp_pair[0].send(b'hello')\n    assert False\n"
    (environment.home / "test_it.py").write_text(test)
    done = environment.run("pytest", "test_it.py", "--iwarp-recordings=kept")
    [saved] = environment.home.glob("kept/*.pcap")
    assert (done.returncode, b"hello" in saved.read_bytes()) == (1, True)
    assert f"saved in {saved}" in done.stdout
    assert "5 octets, MSN 1, 'hello'" in done.stdout

    (environment.home / "test_it.py").write_text("def test_it(iwarp_pair): pass\n")
    done = environment.run("python", "-Werror", "-c", IMPORTS_FIRST)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_wheel_holds_every_file_of_the_package_and_the_pytest_plugin(sources):
    tracked = call("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT).splitlines()
    layers = "accel/", "mpa/", "ddp/", "rdmap/"
    expected = {name for name in tracked if name.startswith("iwarp/")}
    expected -= {f"iwarp/{layer[:-1]}" for layer in layers}
    expected |= {f"iwarp/{name}" for name in tracked if name.startswith(layers)}
    expected = {name for name in expected if not name.endswith((".c", ".h"))}
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    built = {"iwarp/accel/_native.abi3.so", "iwarp/_device/preload.abi3.so"}
    assert held == expected | built | {"_iwarp_pytest.py"}
    assert "-cp311-abi3-" in sources["wheel"].name


def test_the_sdist_holds_the_manual_and_no_part_of_the_tests(sources):
    with tarfile.open(sources["sdist"]) as sdist:
        top = {Path(name).parts[1] for name in sdist.getnames() if "/" in name}
    assert top >= {"LICENSE", "README.md", "docs", "examples", "_iwarp_pytest.py"}
    assert "tests" not in top
