"""`Pool`: runs a module over a data set, on every device of one machine or of many."""

from devres.parallel.pool.pool import Pool

__all__ = ["Pool"]
