"""NAGO: search a generator of neural networks, then sample and train networks from it.

Names are imported on first use, so that `import nago` loads neither torch nor ConfigSpace.
`__init__.pyi` lists them, for this module and for type checkers alike.
"""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
