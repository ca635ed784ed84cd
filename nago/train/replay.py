"""Replay a whole step as a CUDA graph, once it has been seen to do what the eager step does."""

import logging
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from nago.train.device import seed_torch
from nago.train.optimizers import State
from nago.train.step import Step

Run = Callable[[], None]
LEAST_TOLERANCE, MOST_TOLERANCE = 0.05, 0.5
"""The bounds on how far a replayed update may lie from the eager one, as shares of its length."""
log = logging.getLogger(__name__)


def capture_cuda(run: Run) -> Run:
    """Warm `run` up on a side stream, as torch.cuda.graph requires, and record it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    before = generator.clone_state()
    try:
        # A capture that fails can leave its own stream current. The outer block puts the right one back.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
            run()
    except RuntimeError:
        generator.graphsafe_set_state(before)  # Older releases leave it capturing, and unusable: pytorch#171263.
        raise
    return graph.replay


def warmed(step: Step, images: Tensor, labels: Tensor) -> Step:
    """`step`, after cuDNN has picked its algorithms for batches of this shape. Its state stays as it is."""
    start = step.state()
    step(images, labels)
    step.restore(start)
    return step


def _effect(step: Step, start: State, run: Run, device: torch.device) -> dict[str, Tensor]:
    """What `run` changes. Weights stand apart from running statistics, which move far more and would hide them."""
    step.restore(start)
    step.set_rate(0.02)
    seed_torch(device, 0)
    run()
    state, weights = step.state(), dict(step.model.named_parameters(remove_duplicate=False))
    changes = defaultdict(list)
    for group in "model", "momentum":
        for name, x in state[group].items():
            if x.is_floating_point():
                kind = group if group != "model" else "weights" if name in weights else "statistics"
                changes[kind].append((x - start[group][name]).flatten())
    return {kind: torch.cat(parts) for kind, parts in changes.items()} | {"loss": step.totals[:1].to("cpu", copy=True)}


def _agrees(found: Tensor, eager: Tensor, repeated: Tensor) -> bool:
    """Whether `found` is about as near to `eager` as a second eager step is. cuDNN does not repeat exactly."""
    length = eager.norm()
    limit = (3 * (repeated - eager).norm()).clamp(LEAST_TOLERANCE * length, MOST_TOLERANCE * length)
    return bool((found - eager).norm() <= limit)


def replayed(
    step: Step, images: Tensor, labels: Tensor, capture: Callable[[Run], Run]
) -> Callable[[Tensor, Tensor], None]:
    """A stand-in for `step` on batches of this shape; or, with a warning, `step` itself. Its state stays as it is.

    The check runs at another rate and on another batch than the capture, so it finds values that were baked in.
    """
    start, static_images, static_labels = step.state(), images.clone(), labels.clone()
    # At float16's first loss scale the gradients overflow, and a step that is skipped would prove nothing.
    checked = start | {"scaler": {name: torch.ones_like(x) for name, x in start["scaler"].items()}}

    def replay_on(batch: Tensor, targets: Tensor) -> None:
        static_images.copy_(batch)
        static_labels.copy_(targets)
        replay()

    other = -images, labels.roll(1, 0)
    # An error here is no fault of the capture, so it passes.
    eager, repeated = (_effect(step, checked, lambda: step(*other), images.device) for _ in range(2))
    try:
        step.restore(start)
        step.set_rate(0.0)
        replay = capture(lambda: step(static_images, static_labels))
        found = _effect(step, checked, lambda: replay_on(*other), images.device)
        if not eager["weights"].any():
            reason = "A CUDA graph cannot be checked, since the first step moves no weight"
        elif differing := [kind for kind in eager if not _agrees(found[kind], eager[kind], repeated[kind])]:
            reason = f"A replayed CUDA graph did not match the eager step in its {', '.join(differing)}"
        else:
            return replay_on
    except RuntimeError as error:
        reason = f"Capturing a CUDA graph failed ({error})"
        step.release()
    finally:
        step.restore(start)
    log.warning("%s. Training goes on without it, more slowly.", reason)
    return step
