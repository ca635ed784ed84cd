"""What a search may choose. Only `domain` needs ConfigSpace, so reading a study does not load it."""

from nago.search_spaces.base import Candidate, OwnSpace, Space
from nago.search_spaces.generators import GeneratorSpace
from nago.search_spaces.named import SPACES

__all__ = ["SPACES", "Candidate", "GeneratorSpace", "OwnSpace", "Space"]
