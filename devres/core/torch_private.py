"""Moved to devres/_torch.py."""

from devres._torch import *  # noqa: F403
