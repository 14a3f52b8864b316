"""Helpers shared by all tests."""

import os
import subprocess
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest

from tests import interpreters

ROOT = interpreters.ROOT


def run_python(code_or_path, *args, timeout=120, env=None, check=True, cwd=None, fresh=False):
    """Run a script (a Path, or a name ending in .py) or source text in a process of its own.

    That may find torch and `torch._dynamo` imported already, unless it is `fresh`.
    `env` is laid over this process's environment; a value of None removes the variable.
    """
    text = str(code_or_path)
    is_script = isinstance(code_or_path, Path) or (text.endswith(".py") and "\n" not in text)
    arguments = [text, *args] if is_script else ["-c", textwrap.dedent(text), *args]
    with (
        open(os.devnull) as stdin,
        tempfile.TemporaryFile("a+") as stdout,
        tempfile.TemporaryFile("a+") as stderr,
    ):
        process = interpreters.start(arguments, stdin, stdout, stderr, env, cwd, fresh)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        result = subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())
    if check:
        assert result.returncode == 0, (
            f"exit code {result.returncode}\nstdout:\n{result.stdout}\nstderr:\n{result.stderr}"
        )
    return result


def run_together(n, fn, timeout=60):
    """Run fn(0) ... fn(n - 1) in threads that start at once; return results or raise an error."""
    start = threading.Barrier(n)
    results, errors = [None] * n, []

    def work(index):
        try:
            start.wait(timeout)
            results[index] = fn(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(n)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout)
        if thread.is_alive():
            errors.append(AssertionError(f"a thread is still running after {timeout} s"))
            break
    if errors:
        raise errors[0]
    return results


def shared_data(name):
    """The path of a file of measured data, kept beside the checkout; skips the test without it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the measured data ../shared/data/{name} is absent")
    return path
