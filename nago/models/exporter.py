"""From a module to an ONNX graph that has been run against it in ONNX Runtime."""

import contextlib
import copy
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from nago.core.errors import ConfigError, message_of
from nago.models.modules import Units

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18
INPUT, OUTPUT = "images", "logits"
_AGREEMENT, _MOST_ROUNDING = 1e-3, 0.05
"""Of the largest output: the gap that is always allowed, and that which float32's own rounding may explain."""
_REASON_LENGTH = 200


def session_of(content: bytes, threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised too.
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _traced(model: nn.Module, example: Tensor) -> "ModelProto":
    """By TorchScript's tracer, which is 15 to 30 times as fast on our networks as `torch.export`."""
    import onnx

    content: Any = io.BytesIO()
    axes = {INPUT: {0: "batch"}, OUTPUT: {0: "batch"}}
    torch.onnx.export(
        model,
        (example,),
        content,
        dynamo=False,
        opset_version=OPSET,
        input_names=[INPUT],
        output_names=[OUTPUT],
        dynamic_axes=axes,
    )
    return onnx.load_from_string(content.getvalue())


def _captured(model: nn.Module, example: Tensor) -> "ModelProto":
    """By `torch.export`, which knows more operators, and keeps the batch's size free where the tracer freezes it."""
    program: Any = torch.onnx.export(
        model,
        (example,),
        dynamo=True,
        opset_version=OPSET,
        input_names=[INPUT],
        output_names=[OUTPUT],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    graph: ModelProto = program.model_proto
    return graph


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """The exporters and the quantiser warn, log and print, at times the whole graph."""
    level = logging.root.manager.disable
    is_fused = torch.backends.mha.get_fastpath_enabled()
    logging.disable(logging.ERROR)
    torch.backends.mha.set_fastpath_enabled(False)  # ONNX lacks that operator: pytorch#143107.
    sys.stdout.flush()
    standard_output = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)  # The tracer prints from C++.
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("always")
            yield caught
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)
        torch.backends.mha.set_fastpath_enabled(is_fused)
        logging.disable(level)


def _reason(error: BaseException) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {message_of(cause).strip().partition(chr(10))[0][:_REASON_LENGTH]}"


def _centre_of(model: nn.Module) -> np.ndarray:
    """Numbers far from 0 are compared by how far they are from their mean."""
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    return np.array(next((hook.mean for hook in hooks if isinstance(hook, Units)), 0))


def disagreement(run: Callable[[Tensor], np.ndarray], model: nn.Module, batches: Sequence[Tensor]) -> str | None:
    """How the outputs of `run` differ from the model's. A very deep network magnifies rounding, in any runtime."""
    centre = _centre_of(model)
    for inputs in batches:
        with torch.no_grad():
            expected = model(inputs).numpy()
        if not np.isfinite(expected).all():
            return "the network's own outputs are not finite"
        try:
            found = run(inputs)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            return f"the file fails on a batch of {len(inputs)} ({_reason(error)})"
        if found.shape != expected.shape:
            return f"the file gives the shape {found.shape}, and the network {expected.shape}"
        gap, size = np.abs(found - expected).max(), np.abs(expected - centre).max()
        if not gap <= _AGREEMENT * size + 4 * np.spacing(np.abs(expected).max()):
            with torch.no_grad():
                rounding = np.abs(copy.deepcopy(model).double()(inputs.double()).numpy() - expected).max()
            if not gap <= min(10 * rounding, _MOST_ROUNDING * size):
                return f"the file's outputs are off by {gap:.3g}, and the network's reach {size:.3g}"
    return None


def random_batches(shape: Sequence[int]) -> list[Tensor]:
    """Of other sizes and values than the graph is made from."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(count, *shape, generator=generator) + offset for count, offset in ((1, 1), (3, -1))]


def checked_graph(model: nn.Module, shape: Sequence[int], batches: Sequence[Tensor]) -> "ModelProto":
    """That of the first exporter whose graph agrees with `model` on the `batches`. The model is a working copy."""
    example = torch.zeros(2, *shape)
    with torch.no_grad():
        outputs = model(example)
    if not isinstance(outputs, Tensor):
        raise ConfigError(f"Export needs a model that returns one tensor, but it gave a {type(outputs).__name__}.")
    faults = []
    for exporter in _traced, _captured:
        with quietly() as caught:
            try:
                graph = exporter(model, example)
                session = session_of(graph.SerializeToString())
            except Exception as error:  # Those of the exporters and of ONNX Runtime share no base class.
                faults.append(_reason(error))
                continue
            fault = disagreement(lambda x, own=session: own.run(None, {INPUT: x.numpy()})[0], model, batches)  # type: ignore[misc]
        if not fault:
            for dimension, size in zip(
                graph.graph.output[0].type.tensor_type.shape.dim[1:], outputs.shape[1:], strict=False
            ):
                dimension.dim_value = size
            return graph
        faults.append(_frozen_at(caught) or fault)
    raise ConfigError(
        f"The {type(model).__name__} cannot be exported for inputs of shape {tuple(shape)}.\n"
        f"With PyTorch's tracer: {faults[0]}\nWith torch.export: {faults[1]}"
    )


def _frozen_at(caught: Sequence[warnings.WarningMessage]) -> str | None:
    """The tracer warns where a size or a branch became a constant. Torch's own layers only check their input so."""
    for found in caught:
        is_own = not Path(found.filename).is_relative_to(Path(torch.__file__).parent)
        if is_own and found.category.__name__ == "TracerWarning":
            return (
                f"line {found.lineno} of {found.filename} reads a tensor as a Python value, so the file would give "
                "other results than the network. Use tensor operations there."
            )
    return None
