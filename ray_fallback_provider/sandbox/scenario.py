"""The released path of `simulation.scenario`."""

from ray_fallback_provider.backends.slurm.settings import Slurm  # noqa: F401
from ray_fallback_provider.simulation.scenario import *  # noqa: F403
from ray_fallback_provider.simulation.scenario import Workload as Work  # noqa: F401
