"""The former home of `replicate`."""

from devres.parallel.replicas import replicate

__all__ = ["replicate"]
