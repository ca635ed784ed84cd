"""A training's epochs in phases. A network on a trunk trains with that frozen, and may then be tuned whole."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from nago.core import seeds
from nago.models.kernels import native
from nago.models.kernels.substitutes import Substitutes
from nago.models.network import Network
from nago.settings import Execution
from nago.train.device import pick_device
from nago.train.loop import Phase
from nago.train.maps import FrozenTrunk
from nago.train.spec import TrainingSpec


def _execution(spec: TrainingSpec) -> Execution:
    """For pretrained layers. On a CPU, depthwise convolutions take several times as long in bfloat16 as in float32."""
    execution, weights = spec.execution, spec.model.pretrained
    is_slow = weights and weights.has_depthwise and pick_device(execution.device).type == "cpu"
    return replace(execution, precision="float32") if is_slow and execution.precision == "auto" else execution


def _mode(model: nn.Module, spec: TrainingSpec) -> contextlib.AbstractContextManager[object] | None:
    """The stages on a trunk have fused steps of their own, which take their BatchNorms."""
    is_wanted = spec.model.pretrained and spec.execution.fused and pick_device(spec.execution.device).type == "cpu"
    kernels = native.load() if is_wanted and spec.compiles else None
    return Substitutes(model.get_submodule("trunk") if spec.model.trunk else model, kernels) if kernels else None


def first_phase(model: nn.Module, spec: TrainingSpec) -> Phase:
    phase = Phase(model, spec.recipe, _execution(spec), spec.seed, _mode(model, spec))
    if not spec.model.trunk:
        return phase
    assert isinstance(model, Network) and model.trunk is not None
    trunk = FrozenTrunk(model.trunk, spec.model.trunk, spec.data, spec.execution)
    return replace(phase, model=model.without_trunk(), trunk=trunk)


def phases(model: nn.Module, spec: TrainingSpec) -> Iterator[Phase]:
    """The trunk thaws only once the first phase has been taken."""
    yield (first := first_phase(model, spec))
    if spec.tuning:
        assert isinstance(model, Network)
        model.requires_grad_().train().set_drop_path(0)
        seed = seeds.derive(spec.seed, "tuning")
        yield replace(first, model=model, recipe=spec.tuning, seed=seed, trunk=None, earlier=spec.recipe.epochs)
