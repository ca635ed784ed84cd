"""Choose how the step runs: by the fastest back end that passes its self-test and does what the eager step does.

At the start of each run, the chosen back end is checked on that network:

- Each Triton call must match its PyTorch form on the same inputs, within 1%.
- The whole fused step must match the plain one. The limit is three times what one more rounding of the images does, and
  at least 5%. A deep network magnifies rounding so much that this limit can exceed the update itself, which is why
  single calls are compared too.
- The replayed graph must match a step on one stream, on another batch and at another learning rate. The limit is three
  times the difference of two such steps, within 5 to 50%.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from nago.core.errors import message_of
from nago.models.blocks import Plain
from nago.models.kernels.compared import Compared
from nago.models.kernels.pytorch import Kernels
from nago.models.network import FusableNetwork, Network
from nago.models.padded import PaddedSteps
from nago.settings import Execution
from nago.settings.training import GRAPH, PLAIN, TRITON
from nago.train import selftest
from nago.train.capture import Capture, StepFunction, capture_cuda, python_state, unknown_code
from nago.train.device import is_out_of_memory, pick_dtype, seed_torch
from nago.train.selftest import CPU, EAGER, Outcomes
from nago.train.step import Step

Effect = Mapping[str, Tensor]
LEAST_TOLERANCE = 0.05
"""As a share of an update's length."""
_RATE = 0.02
MOST_TOLERANCE = 0.5
"""The farthest that a replayed update may lie from the eager one, as a share of its length."""
log = logging.getLogger(__name__)
_TF32_ROUNDING = 2**-10


class Unsound(Exception):
    """A faster way to run the step has failed, or has given another result."""


class Effects:
    """Runs steps from one state, at one rate and with one seed, and gives what each changes. The state comes back."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._start = step.state()
        # At float16's first loss scale the gradients overflow, and a step that is skipped would prove nothing.
        self._checked = self._start | {
            "scaler": {name: torch.ones_like(x) for name, x in self._start["scaler"].items()}
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._step.restore(self._start)

    def __call__(self, run: Callable[[], None]) -> Effect:
        """Weights stand apart from running statistics, which move far more and would hide them."""
        step = self._step
        step.restore(self._checked)
        step.set_rate(_RATE)
        seed_torch(step.totals.device, 0)
        run()
        state, weights = step.state(), dict(step.model.named_parameters(remove_duplicate=False))
        changes = defaultdict(list)
        for group in "model", "momentum":
            for name, x in state[group].items():
                if x.is_floating_point():
                    kind = group if group != "model" else "weights" if name in weights else "statistics"
                    changes[kind].append((x - self._start[group][name]).flatten())
        loss = step.totals[:1].to("cpu", copy=True)
        return {kind: torch.cat(parts) for kind, parts in changes.items()} | {"loss": loss}


def differing(found: Effect, expected: Effect, disturbed: Effect, most: float) -> str:
    """The kinds in which `found` lies more than three times as far from `expected` as `disturbed` does.

    That limit stays between LEAST_TOLERANCE and `most` of the expected change's length.
    """
    kinds = []
    for kind, change in expected.items():
        length = change.norm()
        limit = (3 * (disturbed[kind] - change).norm()).clamp(LEAST_TOLERANCE * length, most * length)
        if not (found[kind] - change).norm() <= limit:
            kinds.append(kind)
    return ", ".join(kinds)


def capture_for(device: torch.device) -> Capture | None:
    return capture_cuda if device.type == "cuda" else None


def warmed(step: Step, images: Tensor, labels: Tensor) -> Step:
    """`step`, after cuDNN has picked its algorithms for batches of this shape. Its state stays as it is."""
    start = step.state()
    step.alone(images, labels)
    step.restore(start)
    return step


def captured(step: Step, images: Tensor, labels: Tensor, capture: Capture) -> Callable[[Tensor, Tensor], None]:
    """A stand-in for `step`. Raises Unsound if there is none. The state stays as it is.

    The check runs at another rate and on another batch than the capture, so it finds values that were baked in. A batch
    of another shape takes the eager step.
    """
    static_images, static_labels = images.clone(), labels.clone()

    def replay(batch: Tensor, targets: Tensor, is_alone: bool = False) -> None:
        if (batch.shape, targets.shape, targets.dtype) != (images.shape, labels.shape, labels.dtype):
            step(batch, targets)
            return
        static_images.copy_(batch)
        static_labels.copy_(targets)
        graphs[0]()
        if step.shared:
            if not is_alone:
                step.shared.average()
            graphs[1]()

    other = -images, labels.roll(1, 0)
    with Effects(step) as effect:
        # An error here is no fault of the capture, so it passes.
        eager, repeated = (effect(lambda: step.alone(*other)) for _ in range(2))
        try:
            step.set_rate(0.0)
            if step.shared:
                graphs = [capture(lambda: step.backward(static_images, static_labels)), capture(step.update)]
            else:
                graphs = [capture(lambda: step.alone(static_images, static_labels))]
            found = effect(lambda: replay(*other, is_alone=True))
        except RuntimeError as error:
            step.release()
            raise Unsound(f"Capturing a CUDA graph failed ({error})") from error
    if not eager["weights"].any():
        raise Unsound("A CUDA graph cannot be checked, since the first step moves no weight")
    if kinds := differing(found, eager, repeated, MOST_TOLERANCE):  # cuDNN does not repeat exactly.
        raise Unsound(f"A replayed CUDA graph did not match the eager step in its {kinds}")
    return replay


@dataclass(frozen=True)
class Backend:
    """`run` takes a step on a batch. `selftests` say how each back end that was tried has fared.

    One that `is_captured` holds the `python_state` that it has `frozen`.
    """

    name: str
    run: Callable[[Tensor, Tensor], None]
    is_captured: bool = False
    selftests: Outcomes = field(default_factory=dict)
    frozen: list[object] | None = None

    def is_outdated(self, step: Step) -> bool:
        return self.is_captured and self.frozen != python_state(step.code)

    def record(self) -> dict[str, Any]:
        return {"backend": self.name, "cuda_graph": self.is_captured, "backend_verdicts": dict(self.selftests)}


def selftests_for(execution: Execution, device: torch.device) -> Outcomes:
    """Those of this card's trial, if the choice is left to us and there is one to make."""
    if execution.backend != "auto" or not execution.fused or not capture_for(device):
        return {}
    return selftest.of_card(device, pick_dtype(execution, device))


def choose(step: Step, images: Tensor, labels: Tensor, execution: Execution) -> Backend:
    """For batches of this shape. One that fails gives way to the next, with a warning. The state stays as it is."""
    found = dict(selftests_for(execution, images.device))
    if execution.backend == "auto":
        names = sorted((name for name in found if found[name]["sound"]), key=lambda name: found[name]["seconds"])
        names = [name for name in names if name != TRITON or (can_fuse(step) and execution.compile is not False)]
    else:
        names = {TRITON: [TRITON, GRAPH], GRAPH: [GRAPH], PLAIN: []}[execution.backend]
    if names[:1] == [TRITON] and not capture_for(images.device):
        names = [TRITON]
    for name in names:
        try:
            backend = prepare(name, step, images, labels)
            return replace(backend, selftests=found, frozen=python_state(step.code))
        except Unsound as reason:
            log.warning("The back end %s is not used, so training is slower. %s.", name, reason)
            found[name] = {"sound": False, "reason": str(reason)}
    last = prepare(EAGER, step, images, labels)
    return replace(last, name=PLAIN if not execution.fused else EAGER if images.is_cuda else CPU, selftests=found)


def can_fuse(step: Step) -> bool:
    model = step.model
    if not isinstance(model, Network | FusableNetwork) or getattr(model, "trunk", None) is not None:
        return False
    return model.tuned and next(model.parameters()).dtype == torch.float32 and model.can_fuse()


def prepare(name: str, step: Step, images: Tensor, labels: Tensor) -> Backend:
    """Raises Unsound if that back end fails, or does not do what the eager step does."""
    step.executor = None
    capture = capture_for(images.device)
    if name == EAGER:
        return Backend(name, warmed(step, images, labels) if images.is_cuda else step)
    if capture and (code := unknown_code(step.code)):
        raise Unsound(
            f"A replay would not run the Python code of {code}. If that does the same in every step, give it the "
            "attribute is_capturable = True"
        )
    if name == TRITON:
        return _triton(step, images, labels, capture)
    if not capture:
        raise Unsound("It needs a GPU")
    return Backend(name, captured(step, images, labels, capture), is_captured=True)


def _triton(step: Step, images: Tensor, labels: Tensor, capture: Capture | None) -> Backend:
    if not can_fuse(step):
        raise Unsound("It takes only sampled networks, speedrun and CIFAR's ResNets, as NAGO has built them")
    try:
        from nago.models.kernels import triton_steps

        if not (images.is_cuda or triton_steps.is_interpreted()):
            raise Unsound("It needs a GPU")
        steps = checked_steps(step, images, labels, triton_steps.TritonKernels())
        step.executor = steps
        if not capture:
            return Backend(TRITON, step)
        streams = [torch.cuda.Stream() for _ in range(steps.lanes - 1)] if images.is_cuda else []
        run = captured(step, images, labels, functools.partial(_on_streams, capture, steps, streams))
        return Backend(TRITON, run, is_captured=True)
    except Exception as error:  # Triton's compiler and driver raise many kinds.
        step.executor = None
        step.release()
        if isinstance(error, Unsound) or is_out_of_memory(error):
            raise
        raise Unsound(f"It failed with {type(error).__name__}: {message_of(error).rstrip('.')}") from error


def _on_streams(capture: Capture, steps: PaddedSteps, streams: list[Any], run: StepFunction) -> StepFunction:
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
