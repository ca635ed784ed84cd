"""What a search may choose. Only `space` needs ConfigSpace, so reading a study does not load it."""

from nago.search_spaces.blueprint import Blueprint
from nago.search_spaces.named import SPACE_KEYS, SPACES, make_blueprint

__all__ = ["SPACES", "SPACE_KEYS", "Blueprint", "make_blueprint"]
