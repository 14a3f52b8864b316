"""Starts Python processes that need not import torch, which takes longer than most of them run.

A server imports torch once, but not devres, and forks for each request. The child then runs its
program as `__main__` and goes through Python's whole shutdown. With DEVRES_SOAK, and wherever a
fork would not be the same as a new process, each one starts from nothing instead.
"""

import atexit
import functools
import gc
import importlib.util
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

_MAY_FORK = sys.platform == "linux" and not (
    os.environ.get("DEVRES_SOAK") or os.environ.get("DEVRES_TEST_DEVICES") == "cuda"
)
_READ_AT_START = ("PYTHON", "OMP_", "TORCH_", "LD_")
_SERVER = "exec(__import__('importlib').import_module('tests.interpreters').serve())"


def environment(changes=None):
    """This process's, with the checkout on the path. A value of None removes the variable."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": search_path, **(changes or {})}
    return {name: str(value) for name, value in variables.items() if value is not None}


_SERVERS_ENVIRONMENT = environment()


def start(arguments, stdin, stdout, stderr, env=None, cwd=None, fresh=False):
    """Like `Popen([sys.executable, *arguments])`, for a script or `-c`. Streams are open files."""
    read_at_start = [name for name in env or () if name.startswith(_READ_AT_START)]
    env, arguments = environment(env), list(map(str, arguments))
    fresh = fresh or any(env.get(name) != _SERVERS_ENVIRONMENT.get(name) for name in read_at_start)
    if fresh or not _MAY_FORK:
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen([sys.executable, *arguments], env=env, cwd=cwd, **streams)
    return _Forked((arguments, env, os.path.abspath(cwd or ".")), [stdin, stdout, stderr])


class _Forked:
    def __init__(self, request, streams):
        self.args, self.returncode = request[0], None
        self._reports, theirs = multiprocessing.Pipe()
        with theirs:
            socket.send_fds(_server(), [b"."], [each.fileno() for each in (theirs, *streams)])
        self._reports.send(request)
        self.pid = self._reports.recv()

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._reports.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = self._reports.recv()
        return self.returncode

    def kill(self):
        if self.returncode is None and not self._reports.poll():
            os.kill(self.pid, signal.SIGKILL)


@functools.cache
def _server():
    """The socket of the server, which ends with this process."""
    ours, theirs = socket.socketpair()
    with theirs:
        command, env = [sys.executable, "-c", _SERVER], _SERVERS_ENVIRONMENT
        process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=env)
    for last_first in process.wait, process.kill, ours.close:
        atexit.register(last_first)
    return ours


def serve():
    """Returns only in a child, with the code that it is to run."""
    import torch

    # Optimizers and DDP import it. But it loads any triton, which reports leaks at an exit that
    # leaves daemon threads running.
    if importlib.util.find_spec("triton") is None:
        import torch._dynamo

    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # Its first call imports a lot.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the watchers.
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os._exit(0)

    # Only a parent learns an exit code, so this process stays behind to watch the real one.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with multiprocessing.connection.Connection(descriptors[0]) as reports:
        request = reports.recv()
        if child := os.fork():
            try:
                reports.send(child)
                reports.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            finally:
                os._exit(0)
    for number, descriptor in enumerate(descriptors[1:]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return _become(*request)


def _become(arguments, env, cwd):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        return compile(arguments[1], "<string>", "exec")
    script = Path(arguments[0]).absolute()
    sys.argv, sys.path[0] = arguments, str(script.parent)
    sys.modules["__main__"].__file__ = str(script)
    return compile(script.read_bytes(), script, "exec")
