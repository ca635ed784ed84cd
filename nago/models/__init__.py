"""An Architecture becomes an nn.Module."""

from nago.models.network import Network, create_model

__all__ = ["Network", "create_model"]
