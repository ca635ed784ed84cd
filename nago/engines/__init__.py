"""Where jobs run. An engine knows nothing of networks."""

from nago.engines.base import Engine, Job, Outcome
from nago.engines.dispatch import Dispatcher, cancel
from nago.engines.settings import ENGINE_KEYS, ENGINES, EngineSettings

__all__ = ["ENGINES", "ENGINE_KEYS", "Dispatcher", "Engine", "EngineSettings", "Job", "Outcome", "cancel"]
