from devres.testing.simulation.probes import stream_log

__all__ = ["stream_log"]
