"""Choose how the step runs: by the fastest back end that has passed its trial, and a check on this very model."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nago.baselines.fusable import FusableNetwork
from nago.errors import message_of
from nago.models.compared import Compared
from nago.models.fused import Plain
from nago.models.kernels import Kernels
from nago.models.network import Network
from nago.models.padded import PaddedSteps
from nago.settings import Execution
from nago.settings.training import GRAPH, PLAIN, TRITON
from nago.train import replay, verdicts
from nago.train.checking import Effects, Unsound, differing
from nago.train.device import is_out_of_memory, pick_dtype
from nago.train.step import Step
from nago.train.verdicts import CPU, EAGER, Verdicts

_TF32_ROUNDING = 2**-10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """`run` takes a step on a batch. `verdicts` say how each back end that was tried has fared."""

    name: str
    run: Callable[[Tensor, Tensor], None]
    is_captured: bool = False
    verdicts: Verdicts = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        return {"backend": self.name, "cuda_graph": self.is_captured, "backend_verdicts": dict(self.verdicts)}


def verdicts_for(execution: Execution, device: torch.device) -> Verdicts:
    """Those of this card's trial, if the choice is left to us and there is one to make."""
    if execution.backend != "auto" or not execution.fused or not replay.capture_for(device):
        return {}
    return verdicts.of_card(device, pick_dtype(execution, device))


def choose(step: Step, images: Tensor, labels: Tensor, execution: Execution) -> Backend:
    """For batches of this shape. One that fails gives way to the next, with a warning. The state stays as it is."""
    found = dict(verdicts_for(execution, images.device))
    if execution.backend == "auto":
        names = sorted((name for name in found if found[name]["sound"]), key=lambda name: found[name]["seconds"])
        names = [name for name in names if name != TRITON or (can_fuse(step) and execution.compile is not False)]
    else:
        names = {TRITON: [TRITON, GRAPH], GRAPH: [GRAPH], PLAIN: []}[execution.backend]
    if names[:1] == [TRITON] and not replay.capture_for(images.device):
        names = [TRITON]
    for name in names:
        try:
            return replace(prepare(name, step, images, labels), verdicts=found)
        except Unsound as reason:
            log.warning("The back end %s is not used, so training is slower. %s.", name, reason)
            found[name] = {"sound": False, "reason": str(reason)}
    last = prepare(EAGER, step, images, labels)
    return replace(last, name=PLAIN if not execution.fused else EAGER if images.is_cuda else CPU, verdicts=found)


def can_fuse(step: Step) -> bool:
    model = step.model
    if not isinstance(model, Network | FusableNetwork):
        return False
    return model.tuned and next(model.parameters()).dtype == torch.float32 and model.can_fuse()


def prepare(name: str, step: Step, images: Tensor, labels: Tensor) -> Backend:
    """Raises Unsound if that back end fails, or does not do what the eager step does."""
    step.executor = None
    capture = replay.capture_for(images.device)
    if name == EAGER:
        return Backend(name, replay.warmed(step, images, labels) if images.is_cuda else step)
    if name == TRITON:
        return _triton(step, images, labels, capture)
    if not capture:
        raise Unsound("It needs a GPU")
    return Backend(name, replay.captured(step, images, labels, capture), is_captured=True)


def _triton(step: Step, images: Tensor, labels: Tensor, capture: replay.Capture | None) -> Backend:
    if not can_fuse(step):
        raise Unsound("It takes only sampled networks, speedrun and CIFAR's ResNets, as NAGO has built them")
    try:
        from nago.models import triton_steps

        if not (images.is_cuda or triton_steps.is_interpreted()):
            raise Unsound("It needs a GPU")
        steps = checked_steps(step, images, labels, triton_steps.TritonKernels())
        step.executor = steps
        if not capture:
            return Backend(TRITON, step)
        streams = [torch.cuda.Stream() for _ in range(steps.lanes - 1)] if images.is_cuda else []
        run = replay.captured(step, images, labels, functools.partial(_on_streams, capture, steps, streams))
        return Backend(TRITON, run, is_captured=True)
    except Exception as error:  # Triton's compiler and driver raise many kinds.
        step.executor = None
        step.release()
        if isinstance(error, Unsound) or is_out_of_memory(error):
            raise
        raise Unsound(f"It failed with {type(error).__name__}: {message_of(error).rstrip('.')}") from error


def _on_streams(capture: replay.Capture, steps: PaddedSteps, streams: list[Any], run: replay.Run) -> replay.Run:
    """Only the graph has several streams. So the eager step that it is checked against can have no race."""
    steps.streams = streams
    try:
        return capture(run)
    finally:
        steps.streams = ()


def checked_steps(step: Step, images: Tensor, labels: Tensor, kernels: Kernels) -> PaddedSteps:
    """Fused steps by `kernels`, once each call has matched its PyTorch form, and the whole step the plain one.

    How far the whole step may differ follows from what one more rounding of the images does to it.
    """
    steps = PaddedSteps(step.model, compared := Compared(kernels))
    rounding = max(torch.finfo(step.dtype).eps, _TF32_ROUNDING if images.is_cuda else 0)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images.device)
    disturbed_images = images * (1 + rounding * noise)
    with Effects(step) as effect:
        step.executor = lambda dtype: Plain()
        expected = effect(lambda: step.alone(images, labels))
        disturbed = effect(lambda: step.alone(disturbed_images, labels))
        step.executor = steps
        found = effect(lambda: step.alone(images, labels))
        step.executor = None
    if compared.wrong:
        raise Unsound(f"Its kernels gave wrong {', '.join(sorted(compared.wrong))}")
    if kinds := differing(found, expected, disturbed, math.inf):
        raise Unsound(f"It did not match the eager step in its {kinds}")
    steps.kernels = kernels
    return steps
