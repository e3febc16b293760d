"""Starts the product's processes as forks of one that has made their imports, which take seconds.

`install` makes `subprocess.Popen` fork wherever it would run `python -m` on one of the product's
modules. A fork is its caller's own child, with the files, environment, session, cores and command
line that it would have had. Every fork has a fork server too, so a gateway's workers and a worker's
ranks start the same way.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec

# A process with this in its environment starts afresh, and so do all that it starts.
UNFORKED = {"THROUGHLINE_TEST_UNFORKED": "1"}

_PACKAGES = "llm_engine", "llm_gateway", "llm_kvstore"
_PRELOADED = (
    "llm_engine.backends.cpu",
    "llm_engine.startup",
    "llm_engine.worker.cli",
    "llm_engine.worker.service",
    "llm_gateway.cli",
    "llm_gateway.commands.serve",
    "llm_kvstore.cli",
    "xgrammar",
)
# Python and those imports read such variables only once, so a fork could not have other values.
_READ_ONCE = "CUDA_", "HF_", "LANG", "LC_", "LD_", "MKL_", "OMP_", "PYTHON"
_TITLE = "fork-server".ljust(4096)  # a fork writes its command line over this argument
_LIBC, _PR_SET_CHILD_SUBREAPER = ctypes.CDLL(None), 36


class Launch(msgspec.Struct):
    """What a fork is to become. `fds` has the numbers for the files that are sent with it."""

    command: list[str]
    env: dict[str, str]
    cwd: str
    cores: set[int]
    fds: list[int]
    process_group: int | None  # None for a session of its own


class ForkClient:
    """Takes the place of the function with which `subprocess` starts every process."""

    def __init__(self, server=None):
        self._server, self._fork_exec = server, subprocess._fork_exec
        self._pid, self._read_once = os.getpid(), _read_once(os.environ)
        self._lock = threading.RLock()

    def __call__(self, *arguments):
        command, _, _, kept, cwd, env, stdin, _, _, stdout, _, stderr, _, errors = arguments[:14]
        _, new_session, group = arguments[14:17]
        command = list(map(os.fsdecode, command))
        env = dict(os.environ if env is None else (os.fsdecode(e).split("=", 1) for e in env))
        if not self._can_fork(command, env):
            return self._fork_exec(*arguments)
        fds = {n: n if fd < 0 else fd for n, fd in enumerate((stdin, stdout, stderr))}
        fds |= {fd: fd for fd in kept if fd != errors}
        group = None if new_session else os.getpgrp() if group < 0 else group
        cwd = str(Path(cwd or ".").absolute())
        launch = Launch(command, env, cwd, os.sched_getaffinity(0), list(fds), group)
        with self._lock:
            self._server = self._server or _start_server()
            _adopt_orphans(True)
            try:
                socket.send_fds(self._server, [msgspec.json.encode(launch)], list(fds.values()))
                pid = self._server.recv(32)
            finally:
                _adopt_orphans(False)
        assert pid, "The fork server has ended. Standard error says why."
        return int(pid)

    def _can_fork(self, command, env):
        program, option, module, *_ = [word for word in command if word != "-P"] + ["", ""]
        return (
            (program, option) == (sys.executable, "-m")
            and module.startswith(_PACKAGES)
            and len(os.fsencode(" ".join(command))) < len(_TITLE)
            and env.keys().isdisjoint(UNFORKED)
            and _read_once(env) == self._read_once
            and os.getpid() == self._pid
        )


def install(server=None):
    subprocess._fork_exec = ForkClient(server)


def is_fork_server(process):
    return _TITLE in process.cmdline()


def _read_once(env):
    return {k: v for k, v in env.items() if k.startswith(_READ_ONCE) and k != "PYTHONPATH"}


def _adopt_orphans(adopts):
    """A server leaves each fork an orphan, and Linux gives it to the nearest ancestor that asks."""
    assert _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopts)) == 0


def _start_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", __file__, str(theirs.fileno()), _TITLE]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with theirs:  # it ends when `ours` closes
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=env,
            process_group=0,
        ).returncode = 0  # or Popen would warn that nobody waits for it
    return ours


def _serve(client):
    """Forks for each request. Returns only in a fork, once the client has adopted it."""
    while True:
        message, fds, *_ = socket.recv_fds(client, 2**20, 64)
        if not message:
            os._exit(0)
        if (parent := os.fork()) == 0:
            parent = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == parent:
                time.sleep(0.001)
            return msgspec.json.decode(message, type=Launch), fds
        os.waitpid(parent, 0)
        _close(fds)


def _close(fds):
    for fd in fds:
        os.close(fd)


def _show_command(command):
    """Writes it at the end of the memory that `ps` reads, whose size cannot change."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    line = os.fsencode("\0".join([*command, ""])).rjust(end - start, b"\0")
    ctypes.memmove(start, line, len(line))


def _become(launch, fds, client, server):
    """Does what exec would, and tells the client. Returns the socket to its own server."""
    _show_command(launch.command)
    os.sched_setaffinity(0, launch.cores)
    with client:
        client.send(b"%d" % os.getpid())
    # Each moves beyond all the wanted numbers first, since it may have another's.
    beyond = max(launch.fds) + 1
    own = [server.detach(), *fds]
    server_fd, *moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, beyond) for fd in own]
    _close(own)
    for fd, number in zip(moved, launch.fds, strict=True):
        os.dup2(fd, number)
    _close(moved)
    os.chdir(launch.cwd)
    os.environ.clear()
    os.environ.update(launch.env)
    paths = list(filter(None, launch.env.get("PYTHONPATH", "").split(os.pathsep)))
    sys.path[:0] = paths if "-P" in launch.command else [launch.cwd, *paths]
    return socket.socket(fileno=server_fd)


def main():
    client = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    # Python still shuts down in full. This skips only the slow C++ destructors of those imports.
    _LIBC.on_exit(_LIBC._exit, None)
    while True:
        launch, fds = _serve(client)
        if launch.process_group is None:
            os.setsid()
        else:
            os.setpgid(0, launch.process_group)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if server := os.fork():
            break
        # This is the fork's own server, which must be among its descendants.
        client.close()
        ours.close()
        _close(fds)
        client = theirs
    os.setpgid(server, server)  # a signal to the fork's group is not for it
    theirs.close()
    install(_become(launch, fds, client, ours))
    module, *sys.argv[1:] = launch.command[launch.command.index("-m") + 1 :]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
