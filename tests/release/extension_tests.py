"""Runs the tests that reach the extensions, against the build in a folder.

Usage: extension_tests.py FOLDER MARK [PYTEST ARGUMENTS]. MARK is text that only that build holds.
"""

import os
import sys
from pathlib import Path

import pytest

folder, mark, *arguments = sys.argv[1:]
sys.path.insert(0, folder)
# A test's child process gets the checkout's own build, which a sanitizer would only slow down.
for variable in "LD_PRELOAD", "PYTHONMALLOC":
    os.environ.pop(variable, None)

from devres import _native  # noqa: E402
from devres.nufft import _convolution  # noqa: E402

for extension in _native, _convolution:
    assert mark.encode() in Path(extension.__file__).read_bytes(), f"{extension} is another build"
tests = ["tests/core", "tests/nufft/test_convolution.py"]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *tests, *arguments]))
