"""Runs tests on ranks that are started once per test file, since starting them takes seconds.

    ranks = Ranks(2)
    launch = ranks.fixture()

    @ranks.test
    def test_something(rank): ...

The function runs in every rank, with the environment that torchrun would set, on loopback.
One launcher imports torch and forks the ranks, which then end as any script does.
"""

import importlib
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

from tests.support import ROOT

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
LOOPBACK["TP_SOCKET_IFNAME"] = LOOPBACK["GLOO_SOCKET_IFNAME"]
TIMEOUT = 200


class Ranks:
    def __init__(self, count, *, simulated=0, quiet=True):
        """With `quiet`, anything that a rank writes to stderr is a failure."""
        self._count, self._simulated, self._quiet = count, simulated, quiet
        self._ranks = []

    def fixture(self):
        @pytest.fixture(scope="module", autouse=True)
        def end_ranks():
            yield
            self.end()

        return end_ranks

    def test(self, function):
        def test():
            self.run(function)

        test.on_rank = function
        return test

    def run(self, function, *args, dying=None):
        """Call `function(rank, *args)` everywhere. The rank `dying` is not expected to return."""
        if not self._ranks:
            self._start()
        module = os.path.relpath(function.__code__.co_filename, ROOT)[:-3].replace(os.sep, ".")
        waiting = {pipe: rank for rank, (pipe, _) in enumerate(self._ranks) if rank != dying}
        for pipe, _ in self._ranks:
            pipe.send((module, function.__name__, args))
        failures, deadline = [], time.monotonic() + TIMEOUT
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        ):
            rank = waiting.pop(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                failure = "it died"
            if failure:
                failures.append(f"rank {rank}: {failure}")
                deadline = min(deadline, time.monotonic() + 3)  # The others may be waiting for it.
        failures += [f"rank {rank} did not finish" for rank in waiting.values()]
        if failures:
            errors = [text for _, text in self._stop(patience=0)]
            pytest.fail("\n".join(failures + errors), pytrace=False)
        if dying is not None:
            self.end(dying)

    def end(self, dying=None):
        for rank, (code, stderr) in enumerate(self._stop(patience=TIMEOUT)):
            assert code == 0 or rank == dying, f"rank {rank} exited with {code}:\n{stderr}"
            assert not (self._quiet and stderr), f"rank {rank} wrote:\n{stderr}"

    def _start(self):
        # The store lives here, as in torchrun's agent, but listens on loopback alone.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
        variables = {
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], self._count),
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0},
            **{"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RUN_ID": "test"},
            **{"TORCHELASTIC_RESTART_COUNT": 0, "OMP_NUM_THREADS": 1, **LOOPBACK},
        }
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(self._count)), strict=True)
        logs = [tempfile.TemporaryFile("w+") for _ in ours]  # noqa: SIM115
        descriptors = [each.fileno() for each in (*theirs, *logs)]
        self._launcher = subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, [self._simulated, *descriptors])],
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            process_group=0,
        )
        for pipe in theirs:
            pipe.close()
        self._ranks = list(zip(ours, logs, strict=True))

    def _stop(self, patience):
        """Each rank's exit code, and what it wrote to stderr."""
        ranks, self._ranks = self._ranks, []
        if not ranks:
            return []
        for pipe, _ in ranks:
            pipe.close()
        try:
            codes = list(map(int, self._launcher.communicate(timeout=patience)[0].split()))
        except subprocess.TimeoutExpired:
            os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.communicate()
            codes = [-signal.SIGKILL] * len(ranks)
        self._store = None
        outcomes = []
        for code, (_, log) in zip(
            codes or [self._launcher.returncode] * len(ranks), ranks, strict=True
        ):
            with log:
                log.seek(0)
                outcomes.append((code, log.read()))
        return outcomes


def launch(simulated, *descriptors):
    pipes, logs = descriptors[: len(descriptors) // 2], descriptors[len(descriptors) // 2 :]
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # Its first call imports a lot.
    children = []
    for rank, (pipe, log) in enumerate(zip(pipes, logs, strict=True)):
        if (child := os.fork()) == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            os.dup2(log, sys.stderr.fileno())
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            for other in pipes[rank + 1 :]:
                os.close(other)
            return serve(pipe, simulated)
        os.close(pipe)
        children.append(child)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
    os._exit(0)


def serve(descriptor, simulated):
    if simulated:
        importlib.import_module("devres.testing").simulate(simulated)
    pipe = multiprocessing.connection.Connection(descriptor)
    while True:
        try:
            module, name, args = pipe.recv()
        except EOFError:
            return
        try:
            function = getattr(importlib.import_module(module), name)
            getattr(function, "on_rank", function)(int(os.environ["RANK"]), *args)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


if __name__ == "__main__":
    launch(*map(int, sys.argv[1:]))
