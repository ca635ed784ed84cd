"""The search methods by name. A built-in one is a schedule with a proposer, or a whole optimizer that refines."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from nago.core import seeds
from nago.core.errors import ConfigError, PluginError, message_of, need, show
from nago.core.registry import Registry
from nago.core.trial import Proposal, State, Trial
from nago.methods.base import Optimizer, Problem, RandomProposer
from nago.methods.proposers import DensityProposer, EvolutionProposer
from nago.methods.schedules import Hyperband, Rounds, Scheduled, Tapering

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

KEYS, NETWORKS = "keys", "single networks"
_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True)
class Method:
    """A way to search. Without a `schedule`, all trials get the full budget.

    `searches` are the structures of the spaces that it suits. `for_several` names what to take in place of a method
    for one objective. `default_costs` are objectives unless the user names others. `extra` is the optional package that
    it needs, `options` are its own settings with their defaults, and `optimizer` is the class of a user's method.
    With `takes_signals`, it learns from the metrics that need no training. With `inherits`, it starts networks from
    the weights of others.
    """

    summary: str
    build: Callable[[Problem], Optimizer]
    schedule: type[Hyperband | Tapering | Rounds] | None = None
    searches: tuple[str, ...] = (KEYS,)
    for_several: str | None = None
    default_costs: tuple[str, ...] = ()
    extra: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    optimizer: type[Optimizer] | None = None
    name: str = ""
    takes_signals: bool = False
    inherits: bool = False

    def suits(self, domain: "SearchSpace") -> bool:
        return domain.structure in self.searches and (domain.can_inherit or not self.inherits)

    def check(self, domain: "SearchSpace", objectives: Sequence[str]) -> None:
        if self.extra:
            need(self.extra, f"The method {self.name}", self.extra)
        if not self.suits(domain):
            fitting = [name for name, method in METHODS.items() if method.suits(domain)]
            fitting.sort(key=lambda name: len(METHODS[name].searches))
            hint = " Or run nago refine on a study or an architecture." if NETWORKS in self.searches else ""
            if domain.structure in self.searches:
                cause = "passes weights from one network to the next, which it cannot do for cells"
            else:
                cause = f"searches {self.searches[0]}, and does not search {domain.structure}"
            raise ConfigError(f"{self.name} {cause}. Choose from: {', '.join(fitting)}.{hint}")
        if len(objectives) > 1 and not self.optimizer and (self.for_several or domain.structure == NETWORKS):
            other = f"Use --method {self.for_several} or mf-bo, or bound" if self.for_several else "Bound"
            raise ConfigError(
                f"{self.name} takes one objective, not {show(objectives)}. {other} the others by --limit."
            )

    def read_options(self, given: Mapping[str, Any], domain: Any) -> dict[str, Any]:
        if idle := [key for key in given if key not in self.options]:
            raise ConfigError(f"{idle[0]} has no effect with the method {self.name}. Remove it.")
        options = {**self.options, **given}
        if "encoder" in given:
            options["encoder"] = _imported("papers.encoder:encoder_for", domain, given["encoder"])
        return options


def _imported(name: str, *arguments: Any) -> Any:
    """Call `package.module:function`, which is imported only now. It may load PyTorch, or be one of the papers."""
    return pkgutil.resolve_name(f"nago.{name}")(*arguments)


_gaussian_process = partial(_imported, "methods.gp:GpProposer")


_bayesian_network = partial(_imported, "papers.bnn:BnnProposer")


_hpbandster = partial(_imported, "papers.hpbandster:HpBandSterProposer")


def _scheduled(
    summary: str, proposer: Callable[[Problem], RandomProposer], schedule: Any = None, **rest: Any
) -> Method:
    return Method(summary, partial(Scheduled, proposer, schedule or Hyperband), schedule, **rest)


def _refining(summary: str, name: str, **options: object) -> Method:
    return Method(f"to refine: {summary}", partial(_imported, name), searches=(NETWORKS,), options=options)


METHODS = {
    "bohb": _scheduled(
        "Hyperband, with new configs from a density model of results", DensityProposer, Hyperband, for_several="mo-bohb"
    ),
    "mf-bo": _scheduled(
        "multi-fidelity: a Gaussian process over all budgets", _gaussian_process, Tapering, takes_signals=True
    ),
    "mobo": _scheduled(
        "a Gaussian process and hypervolume improvement, at the full budget",
        _gaussian_process,
        default_costs=("memory",),
    ),
    "mobo-bnn": _scheduled(
        "the paper's mobo: a Bayesian neural network with a noise head, and local penalisation",
        _bayesian_network,
        default_costs=("memory",),
    ),
    "mo-bohb": _scheduled(
        "bohb that promotes and models by Pareto rank", DensityProposer, Hyperband, default_costs=("memory",)
    ),
    "bo": _scheduled(
        "a Gaussian process and expected improvement, at the full budget", _gaussian_process, for_several="mobo"
    ),
    "evolution": _scheduled(
        "regularised evolution; NSGA-II for several objectives", EvolutionProposer, searches=(KEYS, NETWORKS)
    ),
    "hyperband": _scheduled("successive halving of random configs", RandomProposer, Hyperband),
    "random": _scheduled("random configs at the full budget", RandomProposer, searches=(KEYS, NETWORKS)),
    "hpbandster": _scheduled(
        "bohb with HpBandSter's sampler, as in the paper",
        _hpbandster,
        Hyperband,
        for_several="mo-bohb",
        extra="hpbandster",
    ),
    "morph": replace(
        _refining("edits that start from their parent's weights", "methods.morph:Morph"), schedule=Rounds, inherits=True
    ),
    "delta-nas": _refining(
        "edits chosen by a proxy and by results", "papers.delta_nas:Delta", proxy="naswot", pairs=64
    ),
    "delta-nas-published": _refining(
        "edits chosen by a proxy alone", "papers.delta_nas:PublishedDelta", proxy="zen", pairs=256
    ),
    "arch2vec-bo": _refining("Bayesian optimisation on pre-trained embeddings", "papers.arch2vec:Dngo", encoder=None),
    "arch2vec-rl": _refining("REINFORCE on pre-trained embeddings", "papers.arch2vec:Reinforce", encoder=None),
    "arch2vec-gd": _refining("gradient ascent on pre-trained embeddings", "papers.arch2vec:Ascent", encoder=None),
    "supervised-bo": _refining("arch2vec-bo with embeddings learned from results", "papers.arch2vec:SupervisedDngo"),
    "supervised-rl": _refining(
        "arch2vec-rl with embeddings learned from results", "papers.arch2vec:SupervisedReinforce"
    ),
    "supervised-gd": _refining("arch2vec-gd with embeddings learned from results", "papers.arch2vec:SupervisedAscent"),
    "sep-evolution": _refining("evolution with shortest-edit-path crossover", "papers.crossover:SepEvolution"),
}


def _fault(new: type, name: str) -> str | None:
    is_fit = issubclass(new, Optimizer) and new.ask is not Optimizer.ask
    return None if is_fit else "must subclass nago.Optimizer, and define ask(self, rng)."


REGISTRY: Registry[Method] = Registry("method", "nago.methods.registry", _fault, METHODS)


def register_method(name: str) -> Callable[[_Class], _Class]:
    """Make a subclass of `Optimizer` known as `--method name`."""
    return REGISTRY.register(name)


def find_method(method: object) -> Method:
    """The method of a name, or of a subclass of Optimizer."""
    if isinstance(method, type) and issubclass(method, Optimizer):
        name = next((name for name, entry in REGISTRY.entries.items() if entry is method), method.__name__)
        entry: Any = method
    else:
        name = REGISTRY.resolve(method)
        entry = REGISTRY.get(name)
    if isinstance(entry, Method):
        return replace(entry, name=name)

    def build(problem: Problem) -> Optimizer:
        optimizer: Optimizer = entry(problem.space, problem.budgets, problem.objectives)
        return optimizer

    summary = (entry.__doc__ or "").strip().partition("\n")[0]
    return Method(summary, build, Hyperband, (KEYS, NETWORKS), optimizer=entry, name=name)


def checked_ask(optimizer: Optimizer, rng: np.random.Generator, name: str) -> Proposal:
    """The proposal of a user's method. The faults of a plug-in become a PluginError that names it."""
    is_plugin = name in REGISTRY.plugged_in()
    try:
        proposal = optimizer.ask(rng)
    except Exception as error:  # A user's code raises what it likes.
        if not is_plugin:
            raise
        raise PluginError(f"The method {name} raised {type(error).__name__}: {message_of(error)}") from error
    _check_proposal(proposal, optimizer, name)
    known = {*optimizer.space.keys, *optimizer.space.other_keys}
    if is_plugin and (strange := [key for key in proposal.config if key not in known]):
        raise PluginError(f"The method {name} proposed the keys {show(strange)}, which the space lacks.")
    return proposal


def _check_proposal(proposal: object, optimizer: Optimizer, name: str) -> None:
    """Raise a PluginError unless a user's method has proposed something that can be trained."""
    if not isinstance(proposal, Proposal) or not isinstance(proposal.config, dict):
        raise PluginError(f"The method {name} returned {show(proposal)}. ask must return Proposal(config, budget).")
    if not isinstance(proposal.budget, int) or proposal.budget < 1:
        raise PluginError(f"The method {name} proposed the budget {show(proposal.budget)}. Give whole epochs from 1.")
    space = optimizer.space
    needed = [*space.configuration_space.unconditional_hyperparameters, *space.other_keys]
    if lacking := [key for key in needed if key not in proposal.config]:
        raise PluginError(f"The method {name} proposed a config without {show(lacking)}. See self.space.complete.")


def check_method(name: str) -> None:
    """Raise a PluginError unless a user's method runs a small search, and its `ask` only reads."""
    from nago.search_spaces.domain import SearchSpace

    kind = find_method(name).optimizer
    assert kind
    try:
        optimizer = kind(SearchSpace.named("hnag-small"), (1, 2), ("val_error",))
        for id in range(20):
            proposal = checked_ask(optimizer, seeds.stream(id), name)
            if proposal != optimizer.ask(seeds.stream(id)):
                raise PluginError(f"The method {name} gave two proposals for one rng. Change its state only in tell.")
            trial = Trial(**vars(proposal), id=id, seed=id)
            optimizer.tell(trial)
            optimizer.tell(replace(trial, state=State.DONE, metrics={"val_error": seeds.stream(id, "error").random()}))
    except PluginError:
        raise
    except Exception as error:  # A user's code raises what it likes.
        raise PluginError(f"The method {name} raised {type(error).__name__}: {message_of(error)}") from error
