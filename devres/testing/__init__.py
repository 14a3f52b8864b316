"""Test code for several devices on any machine, and test a resource of your own."""

from devres.testing.contract.check import check_resource
from devres.testing.simulation.devices import set_capacity, simulate

__all__ = ["check_resource", "set_capacity", "simulate"]
