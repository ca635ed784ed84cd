"""Networks made by hand, by name, to compare with searched ones. Importing this package does not import torch."""

from nago.baselines.names import MODEL_SOURCES, find_model, list_baselines, register_model_source

__all__ = ["MODEL_SOURCES", "find_model", "list_baselines", "register_model_source"]
