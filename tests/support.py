"""Helpers shared by all tests."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_python(code_or_path, *args, timeout=120, env=None, check=True, cwd=None):
    """Run a script (a Path, or a name ending in .py) or source text in a fresh interpreter.

    `env` is laid over this process's environment; a value of None removes the variable.
    """
    text = str(code_or_path)
    is_script = isinstance(code_or_path, Path) or (text.endswith(".py") and "\n" not in text)
    program = [text] if is_script else ["-c", textwrap.dedent(text)]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": search_path, **(env or {})}
    result = subprocess.run(
        [sys.executable, *program, *map(str, args)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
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
