"""Ray's real autoscaler on a fake clock, with a simulated GCS and raylets in place of a cluster."""

from ray_fallback_provider.sandbox.simulation.simulation import Simulation, Step, simulate

__all__ = ["Simulation", "Step", "simulate"]
