"""The compile step, driven with a stand-in compiler so that it takes no time."""

import fcntl
import sys
import threading

import pytest
import torch

from devres.testing.simulation import library
from tests.support import run_together


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "backend.cpp").write_text("// one")
    (tmp_path / "part.h").write_text("// two")
    return tmp_path


@pytest.fixture
def compile_count(tmp_path, monkeypatch):
    compiler, calls = tmp_path / "compiler.py", tmp_path / "calls"
    compiler.write_text(
        "import sys\n"
        f"open({str(calls)!r}, 'a').write('x')\n"
        "open(sys.argv[sys.argv.index('-o') + 1], 'w').write('library')\n"
        "sys.exit('a complaint' if '--fail' in sys.argv else 0)\n"
    )
    monkeypatch.setenv("CXX", f"'{sys.executable}' -S '{compiler}'")
    return lambda: len(calls.read_text())


def test_it_compiles_once_and_says_so(sources, compile_count, capsys):
    first = library.compiled(sources, sources / "cache")
    assert (
        f"compiling the simulated device for torch {torch.__version__}" in capsys.readouterr().err
    )
    assert library.compiled(sources, sources / "cache") == first
    assert (compile_count(), capsys.readouterr().err) == (1, "")


def test_another_torch_or_source_gets_its_own_library(sources, compile_count, monkeypatch):
    libraries = {library.compiled(sources, sources / "cache")}
    (sources / "part.h").write_text("// edited")
    libraries.add(library.compiled(sources, sources / "cache"))
    monkeypatch.setattr(torch, "__version__", "99.0")
    libraries.add(library.compiled(sources, sources / "cache"))
    assert len(libraries) == compile_count() == 3


@pytest.mark.parametrize(
    "damage", [lambda whole: b"", lambda whole: whole[:-1], lambda whole: b"\0" + whole[1:]]
)
def test_a_damaged_library_is_compiled_again(sources, compile_count, damage):
    path = library.compiled(sources, sources / "cache")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert library.compiled(sources, sources / "cache").read_bytes() == whole
    assert compile_count() == 2


def test_ranks_that_start_together_compile_once(sources, compile_count, monkeypatch):
    all_missed_the_cache, flock = threading.Barrier(4), fcntl.flock

    def flock_together(file, operation):
        if operation & fcntl.LOCK_NB:
            all_missed_the_cache.wait()
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock_together)
    seen = run_together(4, lambda _: library.compiled(sources, sources / "cache").read_bytes()[:7])
    assert (seen, compile_count()) == ([b"library"] * 4, 1)


def test_a_failed_compile_shows_why_and_caches_nothing(sources, compile_count, monkeypatch):
    monkeypatch.setenv("CXX", f"'{sys.executable}' '{sources / 'compiler.py'}' --fail")
    with pytest.raises(RuntimeError, match=r"(?s)could not compile.*a complaint"):
        library.compiled(sources, sources / "cache")
    assert [path.suffix for path in (sources / "cache").iterdir()] == [".lock"]


@pytest.mark.parametrize(("cxx", "cause"), [("", "is on PATH"), ("g++-99", "CXX names 'g..-99'")])
def test_a_missing_compiler_is_explained(sources, monkeypatch, cxx, cause):
    monkeypatch.setenv("PATH", str(sources))
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(RuntimeError, match=f"{cause}.*Install one"):
        library.compiled(sources, sources / "cache")


def test_an_unusable_cache_folder_is_explained(sources, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "part.h"))
    with pytest.raises(RuntimeError, match="Set XDG_CACHE_HOME"):
        library.compiled(sources, library.cache_folder())
