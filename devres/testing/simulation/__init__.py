"""Simulated devices: the Python half of csrc/simulated."""
