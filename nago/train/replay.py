"""Replay a whole step as a CUDA graph, once it has been seen to do what the eager step does."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from nago.train.device import seed_torch
from nago.train.step import Step

Run = Callable[[], None]
TOLERANCE = 0.05
"""How far a replayed update may lie from the eager one, as a share of its length. cuDNN does not repeat exactly."""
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
    # A capture that fails can leave its own stream current. The outer block puts the right one back.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def replayed(
    step: Step, images: Tensor, labels: Tensor, capture: Callable[[Run], Run]
) -> Callable[[Tensor, Tensor], None]:
    """A stand-in for `step` on batches of this shape; or, with a warning, `step` itself. Its state stays as it is.

    The check runs at another rate and on another batch than the capture, so it finds values that were baked in.
    """
    start, static_images, static_labels = step.state(), images.clone(), labels.clone()

    def effect(run: Run) -> list[Tensor]:
        step.restore(start)
        step.set_rate(0.02)
        seed_torch(images.device, 0)
        run()
        state = step.state()
        changes = [
            torch.cat([(x - start[group][name]).flatten() for name, x in state[group].items() if x.is_floating_point()])
            for group in ("model", "momentum")
        ]
        return [*changes, step.totals[:1].to("cpu", copy=True)]

    def replay_on(batch: Tensor, targets: Tensor) -> None:
        static_images.copy_(batch)
        static_labels.copy_(targets)
        replay()

    other = -images, labels.roll(1, 0)
    expected = effect(lambda: step(*other))  # An error here is no fault of the capture, so it passes.
    try:
        step.restore(start)
        step.set_rate(0.0)
        replay = capture(lambda: step(static_images, static_labels))
        found = effect(lambda: replay_on(*other))
        if all((a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)):
            return replay_on
        log.warning("A replayed CUDA graph did not match the eager step. Training goes on without it, more slowly.")
    except RuntimeError as error:
        log.warning("Capturing a CUDA graph failed (%s). Training goes on without it, more slowly.", error)
        step.release()
    finally:
        step.restore(start)
    return step
