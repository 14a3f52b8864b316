"""Plans at a fork and at exit."""

import atexit
import os

from devres.core import disposal
from devres.core.cache import all_shelves


def install() -> None:
    atexit.register(_destroy_all)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disown_all)


def _destroy_all() -> None:
    """While the libraries and device contexts that `destroy` needs still exist."""
    disposal.clear(all_shelves())


def _disown_all() -> None:
    """The child starts cold: the parent's plans may need threads or a context that it lacks."""
    for shelf in all_shelves():
        for entry in shelf.entries:
            entry.disown()
        shelf.entries.clear()
