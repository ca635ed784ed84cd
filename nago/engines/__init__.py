"""Where jobs run. An engine knows nothing of networks."""

from nago.engines.base import Engine, Job, Outcome
from nago.engines.dispatch import Dispatcher, cancel
from nago.engines.setup import EngineSetup

__all__ = ["Dispatcher", "Engine", "EngineSetup", "Job", "Outcome", "cancel"]
