"""The optimizers that search single networks, by the names of their methods."""

from nago.refinement.arch2vec import Ascent, Dngo, SupervisedAscent, SupervisedDngo
from nago.refinement.delta import Delta, PublishedDelta
from nago.refinement.morph import Morph
from nago.refinement.refiner import Refiner
from nago.refinement.reinforce import Reinforce, SupervisedReinforce
from nago.refinement.sep_evolution import SepEvolution

REFINERS: dict[str, type[Refiner]] = {
    "morph": Morph,
    "delta-nas": Delta,
    "delta-nas-published": PublishedDelta,
    "sep-evolution": SepEvolution,
    "arch2vec-bo": Dngo,
    "arch2vec-rl": Reinforce,
    "arch2vec-gd": Ascent,
    "supervised-bo": SupervisedDngo,
    "supervised-rl": SupervisedReinforce,
    "supervised-gd": SupervisedAscent,
}
