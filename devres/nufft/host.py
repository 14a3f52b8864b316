"""Threads, forks and memory on the host."""

import os
import threading

import torch

# FFTW's planner, of which FINUFFT and pyFFTW each have a copy, works under a mutex. A child
# forked while another thread held it would wait for ever, so forks wait for planning to end.
planning = threading.RLock()

_forked = False


def _enter_child() -> None:
    global _forked
    _forked = True
    planning.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=planning.acquire, after_in_parent=planning.release, after_in_child=_enter_child
    )


def thread_count() -> int:
    """torch's thread count, or one where more would hang or vary the rounding.

    OpenMP's threads do not survive a fork, and a child that asks for them never returns.
    """
    if _forked or torch.are_deterministic_algorithms_enabled():
        return 1
    return torch.get_num_threads()
