"""Where jobs run. An engine knows nothing of networks."""

from nago.engines.base import Engine, Job, Outcome
from nago.engines.inline import Inline
from nago.engines.simulated import Simulated

ENGINES = ("inline", "simulated")

__all__ = ["ENGINES", "Engine", "Inline", "Job", "Outcome", "Simulated"]
