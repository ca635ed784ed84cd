"""Where jobs run. An engine knows nothing of networks."""

from nago.engines.base import Engine, Job, Outcome
from nago.engines.inline import Inline

ENGINES = {"inline": Inline}

__all__ = ["ENGINES", "Engine", "Inline", "Job", "Outcome"]
