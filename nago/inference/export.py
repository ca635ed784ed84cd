"""Write a run or any module as ONNX."""

import io
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nago import targets
from nago.core import files, values
from nago.core.errors import ConfigError, need
from nago.models.modules import input_shape, target_of, working_copy
from nago.train.run import Run
from nago.train.storage import load_model

OPSET = 17
MAX_PARAMS = 500_000_000
"""An ONNX file holds at most 2 GiB."""
_AGREEMENT = 1e-3


def trace(model: nn.Module, shape: Sequence[int]) -> tuple[bytes, torch.Size]:
    """The ONNX file's content, and the shape of the logits of one input."""
    content = io.BytesIO()
    with (
        working_copy(model, shape, "exported") as copy,
        torch.no_grad(),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        images = torch.zeros(2, *shape)
        logits = copy(images)
        if not isinstance(logits, Tensor):
            raise ConfigError(f"Export needs a model that returns one tensor, but it gave a {type(logits).__name__}.")
        # On the benchmark's generators this takes 2 to 3 s. dynamo=True takes 12 to 43 s, and needs onnxscript.
        torch.onnx.export(
            copy,
            (images,),
            content,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        )
        # The tracer warns where a size or a branch became a constant. Torch's own layers only check their input so.
        fixed = [found for found in caught if issubclass(found.category, torch.jit.TracerWarning)]  # type: ignore[attr-defined]
        own = [found for found in fixed if not Path(found.filename).is_relative_to(Path(torch.__file__).parent)]
        if own and not _agrees(content.getvalue(), copy, shape):
            raise ConfigError(
                f"Line {own[0].lineno} of {own[0].filename} reads a tensor as a Python value, which ONNX would hold as "
                "a constant, so the file would give other results than the model. Use tensor operations there."
            )
    return content.getvalue(), logits.shape[1:]


def _agrees(content: bytes, model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether the file gives the model's outputs on other batch sizes than it was traced on, and on other values."""
    need("onnxruntime", "Checking an export", extra="onnx")
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    generator = torch.Generator().manual_seed(0)
    for count, offset in (1, 1), (3, -1), (2, 0):
        inputs = torch.randn(count, *shape, generator=generator) + offset
        expected = model(inputs).numpy()
        try:
            [found] = session.run(None, {"images": inputs.numpy()})
        except Exception:  # ONNX Runtime's errors share no base class.
            return False
        if found.shape != expected.shape or abs(found - expected).max() > _AGREEMENT * abs(expected).max():
            return False
    return True


def export(
    run: str | os.PathLike[str] | nn.Module, output: str | os.PathLike[str], *, shape: Sequence[int] | None = None
) -> Path:
    """Write a run, or any module as it is in evaluation mode, as a float32 ONNX file that takes any number of images.

    Its input `images` is the normalised NCHW or NCL tensor that the model takes. Its output `logits` holds numbers, in
    the data's units, if that is the target. `shape` is that of one input, by default the model's `input_shape`. The
    metadata hold `mean`, `std`, `class_names`, a `target` other than class and, for a run that crops, `centre_crop`,
    each as JSON. `class_names` is empty unless the model has one for each output.
    """
    need("onnx", "Export", extra="onnx")
    import onnx

    path = values.path("output", output)
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise ConfigError(f"The output must be a file that ends in .onnx, but is {path}.")
    model = run if isinstance(run, nn.Module) else load_model(run)
    params = sum(weight.numel() for weight in model.parameters())
    if params > MAX_PARAMS:
        raise ConfigError(f"The network has {params:,} parameters, and an ONNX file holds {MAX_PARAMS:,}.")
    content, logits_shape = trace(model, input_shape(model, shape))
    proto = onnx.load_from_string(content)
    proto.producer_name = "nago"
    for dimension, size in zip(proto.graph.output[0].type.tensor_type.shape.dim[1:], logits_shape, strict=False):
        dimension.dim_value = size

    # In a module of the user's own, these names may be buffers or methods that mean something else.
    found = {key: getattr(model, key, ()) for key in ("mean", "std", "class_names")}
    notes: dict[str, Any] = {key: value if isinstance(value, tuple | list) else () for key, value in found.items()}
    if logits_shape[:1] != (len(notes["class_names"]),):
        notes["class_names"] = ()
    if target := targets.named(target_of(model)).stored_name:
        notes["target"] = target
    if not isinstance(run, nn.Module) and (share := Run.all_in(run)[0].manifest().centre_crop):
        notes["centre_crop"] = share
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in notes.items()})
    files.write_bytes(path, proto.SerializeToString())
    return path
