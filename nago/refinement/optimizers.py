"""The optimizers that search single networks, by the names of their methods."""

from nago.refinement.arch2vec import Ascent, Dngo, SupervisedDngo
from nago.refinement.delta import Delta, PublishedDelta
from nago.refinement.refiner import Refiner
from nago.refinement.reinforce import Reinforce

REFINERS: dict[str, type[Refiner]] = {
    "delta-nas": Delta,
    "delta-nas-published": PublishedDelta,
    "arch2vec-bo": Dngo,
    "arch2vec-rl": Reinforce,
    "arch2vec-gd": Ascent,
    "supervised-bo": SupervisedDngo,
}
