"""Test code for several devices on any machine."""

from devres.testing.simulated import set_capacity, simulate

__all__ = ["set_capacity", "simulate"]
