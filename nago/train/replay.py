"""Replay a whole step as a CUDA graph, once it has been seen to do what the eager step does."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from nago.train.checking import Effects, Unsound, differing
from nago.train.step import Step

Run = Callable[[], None]
Capture = Callable[[Run], Run]
MOST_TOLERANCE = 0.5
"""The farthest that a replayed update may lie from the eager one, as a share of its length."""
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
        # In the default mode, a call by another thread, such as NCCL's watchdog, would spoil the capture.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            run()
    except RuntimeError:
        generator.graphsafe_set_state(before)  # Older releases leave it capturing, and unusable: pytorch#171263.
        raise
    return graph.replay


def capture_for(device: torch.device) -> Capture | None:
    return capture_cuda if device.type == "cuda" else None


def warmed(step: Step, images: Tensor, labels: Tensor) -> Step:
    """`step`, after cuDNN has picked its algorithms for batches of this shape. Its state stays as it is."""
    start = step.state()
    step.alone(images, labels)
    step.restore(start)
    return step


def captured(step: Step, images: Tensor, labels: Tensor, capture: Capture) -> Callable[[Tensor, Tensor], None]:
    """A stand-in for `step` on batches of this shape. Raises Unsound if there is none. The state stays as it is.

    The check runs at another rate and on another batch than the capture, so it finds values that were baked in.
    """
    static_images, static_labels = images.clone(), labels.clone()

    def replay(batch: Tensor, targets: Tensor, is_alone: bool = False) -> None:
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


def replayed(step: Step, images: Tensor, labels: Tensor, capture: Capture) -> Callable[[Tensor, Tensor], None]:
    """What `captured` gives; or, with a warning, `step` itself."""
    try:
        return captured(step, images, labels, capture)
    except Unsound as reason:
        log.warning("%s. Training goes on without it, more slowly.", reason)
        return step
