"""Starts the supervisor and the program, and then stands in for the program until it ends."""

import ctypes
import errno
import os
import resource
import shutil
import signal
import socket
import struct
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from iwarp._device.config import Config, Sockets
from iwarp._device.identity import write_sysfs
from iwarp._device.library import library_path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PT_INTERP = 3
# The terminal stops and resumes our whole group, so we stop with the program.
_PASSED_ON = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def launch(command: Sequence[str], config: Config) -> int:
    """Returns the program's exit status, or dies of the signal that it died of."""
    library = library_path()
    if (program := shutil.which(command[0])) and _is_static(program):
        config.say(
            f"{command[0]} is linked statically, so only the programs that it starts can see the"
            " device: link it with the shared libibverbs and libc"
        )
    root = Path(tempfile.mkdtemp(prefix="iwarp-run-"))  # which only this user can enter
    try:
        write_sysfs(root / "sys", config.host)
        environment = _environment(root, library)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        reaping = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        supervisor = _start_supervisor(root, config)
    except BaseException:
        shutil.rmtree(root)
        raise
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if not (child := os.fork()):
        signal.signal(signal.SIGCHLD, reaping)
        _become(command, environment, mask, config.say)
    status, has_descendants = _wait_for(child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with supervisor, suppress(OSError):  # it hangs up once the connections have been closed
        supervisor.send(bytes([has_descendants]))
        supervisor.recv(1)
    return _pass_on(os.waitstatus_to_exitcode(status))


def _is_static(path: str) -> bool:
    """Whether it is a 64-bit ELF file that names no dynamic loader."""
    with suppress(OSError, struct.error), open(path, "rb") as file:
        magic, table, size, count = struct.unpack("=5s27xQ14xHH", file.read(58))
        if magic == b"\x7fELF\x02":
            kinds = (os.pread(file.fileno(), 4, table + size * index) for index in range(count))
            return struct.pack("=I", _PT_INTERP) not in kinds
    return False


def _environment(root: Path, library: str) -> dict[str, str]:
    if set(library) & set(": "):  # which LD_PRELOAD takes for separators
        (link := root / "preload.so").symlink_to(library)
        library = str(link)
    given = dict(os.environ)
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        given.pop("LC_CTYPE", None)  # Python sets it for itself in the C locale
    get = given.get
    return {
        **given,
        "IWARP_DEVICE": str(root),
        "SYSFS_PATH": str(root / "sys"),
        "LD_PRELOAD": f"{get('LD_PRELOAD', '')} {library}".strip(),
        # A program that is built with AddressSanitizer would refuse to start behind our library.
        "ASAN_OPTIONS": f"verify_asan_link_order=0:{get('ASAN_OPTIONS', '')}".rstrip(":"),
    }


def _listen(folder: Path, name: str) -> socket.socket:
    """It goes by way of a descriptor, since a socket's address is too short for some paths."""
    folder.mkdir(parents=True, exist_ok=True)
    sock, place = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), os.open(folder, os.O_PATH)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        sock.bind(f"/proc/self/fd/{place}/{name}")
        sock.listen(socket.SOMAXCONN)
        return sock
    finally:
        os.close(place)


def _start_supervisor(root: Path, config: Config) -> socket.socket:
    """It is nobody's child and has no terminal, so it can outlive us and ignore Ctrl-C."""
    ours, theirs = socket.socketpair()
    with ExitStack() as stack:
        files = [_listen(root / "dev/infiniband", name) for name in ("uverbs0", "rdma_cm")]
        sockets = Sockets(*map(stack.enter_context, [theirs, *files]))
        if not (child := os.fork()):
            try:
                os.setsid()
                if not os.fork():
                    _supervise(root, sockets, config)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    return ours


def _supervise(root: Path, sockets: Sockets, config: Config) -> None:
    try:
        kept = {2, *(sock.fileno() for sock in sockets)}
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - kept - {nothing}:
            os.dup2(nothing, fd)  # or whoever reads a pipe of the program's would wait for us too
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        from iwarp._device.supervisor import supervise  # while the program is starting

        supervise(root, sockets, config)
    finally:
        shutil.rmtree(root)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _become(
    command: Sequence[str],
    environment: dict[str, str],
    mask: set[int | signal.Signals],
    say: Callable[[str], object],
) -> NoReturn:
    status = 126  # this and 127 are what a shell gives
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that we cannot pass on
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if os.sep not in command[0] and not shutil.which(command[0]):  # even if a folder is shut
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        say(f"cannot run {command[0]}: {error.strerror}")
    finally:
        os._exit(status)


def _wait_for(child: int) -> tuple[int, bool]:
    """Returns its wait status, and whether any of its descendants live on."""
    status = None
    while True:
        info = signal.sigwaitinfo(_PASSED_ON)
        if info.si_signo != signal.SIGCHLD:
            # A signal from the terminal has reached the program already, unless it is a hang-up.
            if info.si_code <= 0 or info.si_signo not in (signal.SIGINT, signal.SIGQUIT):
                os.kill(child, info.si_signo)
            continue
        try:
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                status = reaped[1] if reaped[0] == child else status
        except ChildProcessError:
            assert status is not None
            return status, False
        if status is not None:
            return status, True


def _pass_on(code: int) -> int:
    if code >= 0:
        return code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or our core would replace the program's
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
    return 128 - code  # if the signal is blocked, or we are a container's first process
