"""How to use the model of `auto`, as text to copy."""

import contextlib
from pathlib import Path

from nago.core import values
from nago.core.errors import ConfigError
from nago.data import images, sound
from nago.inference.export import script_of
from nago.models.modules import is_far
from nago.reporting.parts import Finding
from nago.reporting.subjects import Trained
from nago.train.run import Provenance

_OUTPUTS = {"class": "a logit for each class", "labels": "a logit for each label", "number": "the numbers"}


def _example(final: Trained) -> Path | None:
    """One of its data's files, if those lie in a folder."""
    with contextlib.suppress(ConfigError):  # The data are gone.
        if (source := final.run.data_source()["dataset"]) and Path(source).is_dir():
            suffixes = sound.SUFFIXES if final.manifest.is_sound else images.SUFFIXES
            return next((path for path in Path(source).rglob("[!.]*") if path.suffix.lower() in suffixes), None)
    return None


def _in_onnx_runtime(final: Trained, file: Path) -> Finding:
    known = Provenance.of_run(final.run)
    shape, what = tuple(final.manifest.input_shape or ()), "values as in your data, channels first"
    if final.manifest.is_sound:
        shape, what = (1, sound.RATE), f"samples at {sound.RATE:,} Hz, of any length"
    elif known.is_eight_bit:
        what = "pixels from 0 to 1, channels first"
    kind = "float64" if is_far(*known.scaling.inputs) else "float32"
    snippet = (
        "import numpy, onnxruntime\n"
        f"session = onnxruntime.InferenceSession({str(file)!r})\n"
        f'inputs = numpy.zeros({(1, *shape)}, "{kind}")  # Yours: {what}.\n'
        'print(session.run(None, {"images": inputs})[0])'
    )
    outputs = _OUTPUTS.get(final.target.name, "its outputs")
    return Finding("In your program", f"The file standardises its input, and gives {outputs}.", snippet)


def uses(final: Trained, file: Path) -> list[Finding]:
    """`file` is its ONNX file, which needs an extra and so may be missing."""
    example = _example(final)
    folder = final.run.folder.resolve()
    if not file.is_file():
        command = example and values.command_line("predict", folder, example)
        snippet = f"import nago\nmodel = nago.load_model({str(folder)!r})  # An nn.Module."
        found = [Finding("On your files", "Name any files or folders.", command)] if command else []
        return [*found, Finding("In your program", "There is no ONNX file. nago export writes one.", snippet)]
    found = [_in_onnx_runtime(final, file.resolve())]
    if example and (script := script_of(file.resolve())).is_file():
        text = f"{file.name} stands alone. The script beside it reads your files, and needs no NAGO or PyTorch."
        found.insert(0, Finding("On your files", text, values.shell_line("python", script, example)))
    return found
