"""Many tests rest on `run_python`, so a forked process must fail as a new one would."""

import signal
import subprocess

import pytest

from tests.support import run_python

SCRIPT = """
import atexit, os, sys, neighbour
atexit.register(print, "at exit")
print(__name__, __file__, sys.argv[1:], os.getcwd(), os.environ["GIVEN"], "devres" in sys.modules)
assert "HOME" in os.environ, "no home"
"""


@pytest.mark.parametrize("fresh", [False, True])
def test_a_script_has_its_surroundings_and_its_failure_shows(fresh, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    (cwd := tmp_path / "elsewhere").mkdir()
    env = {"GIVEN": 1, "HOME": None}
    result = run_python(script, 2, env=env, cwd=cwd, check=False, fresh=fresh)
    assert result.stdout == f"__main__ {script} ['2'] {cwd.resolve()} 1 False\nat exit\n"
    assert result.returncode == 1 and result.stderr.endswith("AssertionError: no home\n")


def test_a_crash_at_exit_and_a_hang_show():
    crash = "import atexit, signal; atexit.register(signal.raise_signal, signal.SIGTERM)"
    with pytest.raises(AssertionError, match=f"exit code -{signal.SIGTERM:d}"):
        run_python(crash)
    with pytest.raises(subprocess.TimeoutExpired):
        run_python("import signal; signal.pause()", timeout=0.1)
