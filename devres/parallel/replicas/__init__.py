"""Replicas of a module, in which every reference to the model leads to the replica."""

from devres.parallel.replicas.replication import replicate

__all__ = ["replicate"]
