"""The interface of a kind of target, and the registry of those kinds."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from nago.core.errors import ConfigError, printable, show
from nago.core.registry import Registry, subclass_fault
from nago.targets.cells import Cells, match_classes

if TYPE_CHECKING:
    from torch import Tensor

Criterion = Callable[["Tensor", "Tensor"], "Tensor"]
"""From outputs and targets to the loss, summed over the inputs.

Targets are indices of classes, or rows of probabilities or of standardised numbers.
"""
Moments = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the deviation of each column or channel."""
TRAIN = "train"
DEFAULT = "class"
_Class = TypeVar("_Class", bound=type)
MOST_LISTED = 10_000
"""Up to this many outputs, a result has the figures of each."""
WORST = 12
"""How many mistakes a result lists. Each names its `row` in the images that the split was taken from."""


def moments(rows: np.ndarray) -> Moments:
    """A constant column has the deviation 1."""
    rows = rows.astype(np.float64)
    deviations = np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
    return tuple(rows.mean(0).tolist()), tuple(deviations.tolist())


@dataclass(frozen=True)
class Rules:
    """How strictly targets are read.

    `is_named` says that the user has named the target, so nothing hints at another. Data that are only `for_scoring`
    need not be fit to train on. Those of `is_stored` work keep names that new work would refuse or respell.
    """

    is_named: bool = False
    for_scoring: bool = False
    is_stored: bool = False


class Read(NamedTuple):
    """The `labels` of each split, as `Split` takes them, and the outputs' `names`."""

    labels: dict[str, np.ndarray]
    names: list[str]


class Members(NamedTuple):
    """Pairs of a row and a class that it belongs to. A split keeps some rows of every class for training."""

    rows: np.ndarray
    classes: np.ndarray


class Scores(Protocol):
    """A network's figures on one split."""

    @property
    def losses(self) -> np.ndarray:
        """One for each input, in the order of `rows`."""

    @property
    def rows(self) -> np.ndarray | None:
        """Where those lie among the inputs that the split was taken from."""

    def summary(self) -> dict[str, Any]:
        """The target's `figures`, with `loss` and the number of `images`."""

    def validation(self) -> dict[str, Any]:
        """The target's `validation_metrics`, without their prefix."""

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        """The figures of each output."""

    def mistakes(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """The worst few, each with its `row`."""

    def doubt(self, class_names: Sequence[str]) -> str | None:
        """Why the figures look better than the network is, if they do."""


class Target(ABC):
    """All that depends on what is predicted. Labels are arrays with a row for each input."""

    name: str
    noun: ClassVar[str]
    """The word for one output. A result has the figures of each under test_per_NOUN."""
    plural: ClassVar[str]
    stored_as: ClassVar[type]
    figures: ClassVar[tuple[str, ...]]
    """Those of a test split, each stored as test_NAME. The first is the headline."""
    title: ClassVar[str]
    """The headline in words."""
    validation_metrics: ClassVar[tuple[str, ...]]
    maximized: ClassVar[tuple[str, ...]]
    """The validation metrics in which higher is better."""
    output_figure: ClassVar[str]
    """The figure that ranks the outputs, higher being better."""
    error_meaning: ClassVar[str] = ""
    """What val_error is, unless it is the share of wrong inputs."""
    has_rates: ClassVar[bool] = True
    """Whether the headline and the error are shares, and have a rate's noise. Otherwise they are sizes of errors."""
    takes_numbers: ClassVar[bool] = False
    """Whether cells are quantities, whose decimal marks a format must settle, and not names."""
    has_classes: ClassVar[bool] = False
    """Whether an input has just one output. Those can be weighed, and a module may have more than it needs."""
    safe_augment: ClassVar[str] = "shift"
    """The strongest augmentation that leaves the target as it is, in data that nothing is known of."""
    idle_settings: ClassVar[tuple[str, ...]] = ()
    """Those of the recipe that would have no effect."""

    @property
    def stored_name(self) -> str | None:
        """What a study or an ONNX file notes. They leave the default out."""
        return None if self.name == DEFAULT else self.name

    @property
    def headline(self) -> str:
        return f"test_{self.figures[0]}"

    def counted(self, outputs: int) -> str:
        return f"{outputs:,} {self.noun if outputs == 1 else self.plural}"

    def text(self, value: float) -> str:
        """A value of the headline."""
        return f"{value:.2%}" if self.has_rates else f"{value:.4g}"

    @abstractmethod
    def read(self, parts: Mapping[str, Cells], rules: Rules) -> Read:
        """Check and number the cells of each split, of which TRAIN is one. Every format's targets pass through here."""

    @abstractmethod
    def holds(self, labels: np.ndarray) -> bool:
        """Whether labels of this shape and type are its own."""

    def check(self, labels: np.ndarray, outputs: int) -> None:
        """Raise ConfigError unless the labels suit that many outputs."""
        if labels.shape[1] != outputs or not np.isfinite(labels).all():
            raise ConfigError(f"Labels must be finite, with a column for each of the {outputs} class names.")

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """For each row, the class whose share a split keeps."""
        return np.zeros(len(labels), np.int64)

    def members(self, labels: np.ndarray) -> Members:
        return Members(np.arange(len(labels)), self.strata(labels))

    def units(self, labels: np.ndarray) -> Moments | None:
        """What standardises the training labels, if anything does."""
        return None

    def places(self, names: Sequence[str], known: Sequence[str], source: str) -> np.ndarray:
        """Where each output of the data set `source` lies among those that a network knows."""
        matches = match_classes(names, known)
        if strange := [name for name in names if name not in matches]:
            raise ConfigError(
                f"{printable(source)} has the {self.plural} {show(strange)}, which the network does not know; it has "
                f"{show(list(known))}. Choose another --dataset."
            )
        indices = {name: index for index, name in enumerate(known)}
        return np.array([indices[matches[name]] for name in names])

    def relabelled(self, labels: np.ndarray, places: np.ndarray, outputs: int) -> np.ndarray:
        """The labels for a network with so many outputs, among which ours have these `places`."""
        columns = np.zeros((len(labels), outputs), labels.dtype)
        columns[:, places] = labels
        return columns

    @abstractmethod
    def census(self, labels: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
        """What `check_dataset` tells of the labels of each split."""

    def recipe_defaults(self, augment: str | None) -> dict[str, Any]:
        """Those that differ from a class's, with the `augment` that was given. A cutout may hide all of a label."""
        return {"label_smoothing": 0.0} | ({} if augment == "mask" else {"cutout": 0})

    @abstractmethod
    def default_objective(self, outputs: int) -> str: ...

    @abstractmethod
    def loss(self, smoothing: float, weights: "Tensor | None") -> Criterion: ...

    def condensed(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """What `scores` needs of a batch's outputs, with a row for each input."""
        return outputs

    @abstractmethod
    def scores(self, labels: np.ndarray, condensed: np.ndarray, rows: np.ndarray, units: Moments | None) -> Scores: ...

    @abstractmethod
    def decoded(self, outputs: "Tensor", names: Sequence[str], top: int) -> Iterator[dict[str, Any]]:
        """What `predict` gives for each row of a batch's outputs."""

    def decisions(self, outputs: "Tensor") -> "Tensor | None":
        """What it names for each input, where that is a choice."""
        return None

    def taught(self, outputs: "Tensor") -> "Tensor":
        """A teacher's outputs as the targets of its student."""
        return outputs

    @abstractmethod
    def averaged(self, outputs: "Tensor") -> "Tensor":
        """The outputs of an ensemble, from its members' (members, inputs, outputs)."""

    @abstractmethod
    def sentence(self, metrics: Mapping[str, Any], where: str) -> str:
        """A run's test figures in words. `where` says what they were measured on."""

    @abstractmethod
    def without_learning(self, metrics: Mapping[str, Any]) -> str | None:
        """What a constant prediction would score on that test split, in words."""


def refuse_untrained(parts: Mapping[str, Cells], read: Read, target: Target) -> None:
    """Refuse a class or label that is scored and never trained on, which is usually a slip in its name."""
    trained = target.members(read.labels[TRAIN]).classes
    for part, labels in read.labels.items():
        rows, classes = target.members(labels)
        if (is_new := ~np.isin(classes, trained)).any():
            first = int(is_new.argmax())
            fault = f"no training row has the {target.noun} {show(read.names[classes[first]])}"
            raise ConfigError(printable(f"{parts[part].row(rows[first])}: {fault}. Check its name, or remove it."))


TARGETS: Registry[type] = Registry("target", "nago.targets", lambda new, name: subclass_fault(new, Target))


def register_target(name: str) -> Callable[[_Class], _Class]:
    """Make a subclass of `Target` known as `--target name`. Most subclass `Classes`, `Labels` or `Numbers`."""
    return TARGETS.register(name)


@functools.cache
def _instance(kind: type, name: str) -> Target:
    target: Target = kind()
    target.name = name
    return target


def named(name: str | None) -> Target:
    found = TARGETS.resolve(name or DEFAULT)
    return _instance(TARGETS.entries[found], found)


def loaded() -> list[Target]:
    """The built-in targets, and then those of the plug-ins that have been loaded."""
    return list(map(named, TARGETS.entries))


def of_labels(labels: np.ndarray, name: str | None = None) -> Target:
    """The target whose labels have this shape and type: that of the `name` if it can be, and else the first."""
    if found := next((target for target in (named(name), *loaded()) if target.holds(labels)), None):
        return found
    raise ConfigError(
        f"labels must be whole numbers, or rows of booleans or floats, not {labels.dtype} {labels.shape}."
    )


def of_metrics(metrics: Mapping[str, Any]) -> Target:
    """The first target whose headline is among a run's test figures."""
    return next(target for target in loaded() if target.headline in metrics)


def accuracy_in(metrics: Mapping[str, Any]) -> float:
    if "test_accuracy" not in metrics:
        target = of_metrics(metrics)
        raise ConfigError(f"The target {target.name} has no accuracy. See metrics['{target.headline}'].")
    return float(metrics["test_accuracy"])


def worst_mistakes(losses: np.ndarray, is_wrong: np.ndarray, rows: np.ndarray | None) -> list[tuple[int, int]]:
    """The place and row of the wrong images with the highest loss. Without `rows`, the two are the same."""
    rows = np.arange(len(losses)) if rows is None else rows
    order = np.lexsort((rows, -losses))
    return [(place, int(rows[place])) for place in order[is_wrong[order]][:WORST]]
