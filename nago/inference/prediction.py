"""Predict with a trained run: a class, several labels, or numbers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nago import files, targets, values
from nago.errors import ConfigError
from nago.inference.inputs import Inputs, reader_for
from nago.models.custom import outputs_of
from nago.settings import Execution, FileSettings
from nago.train.device import pick_device
from nago.train.evaluation import inference_batch
from nago.train.modules import target_of
from nago.train.provenance import Provenance
from nago.train.run import Run
from nago.train.weights import Runs, load_model

Row = dict[str, Any]


def _outputs(model: Any, inputs: Inputs, device: torch.device) -> Iterator[Tensor]:
    size = inference_batch(model, model.input_shape)
    for start in range(0, len(inputs.keys), size):
        normalised = (inputs.read(slice(start, start + size)) - np.array(model.mean)) / np.array(model.std)
        x = torch.from_numpy(normalised).float().permute(0, 3, 1, 2).reshape(-1, *model.input_shape)
        with torch.no_grad():
            outputs = outputs_of(model(x.contiguous().to(device)))[0]
        yield outputs


def flat_row(result: Row) -> Row:
    """A prediction as the cells of a table."""
    row = {key: value for key, value in result.items() if key in ("image", "file", "row", "class", "probability")}
    if "labels" in result:
        row["labels"] = ";".join(result["labels"])
    for place, (name, probability) in enumerate(list(result.get("top", {}).items())[1:], 2):
        row |= {f"class_{place}": name, f"probability_{place}": probability}
    outputs = result.get("numbers") or result.get("probabilities", {})
    return row | {f"predicted {name}" if name in row else name: value for name, value in outputs.items()}


def _checked_output(output: object, given: Any) -> Path:
    path = values.path("output", output)
    if path.is_dir() or path.suffix.lower() != ".csv":
        raise ConfigError(f"The output must be a file that ends in .csv, but is {path}.")
    entries = given if isinstance(given, list | tuple) else [given]
    if any(
        isinstance(one, str | os.PathLike) and values.path("image", one).resolve() == path.resolve() for one in entries
    ):
        raise ConfigError(f"{path} is also an input. Choose another output.")
    return path


def predict(
    run: Runs,
    paths: Any,
    *,
    top: int = 5,
    device: str = "auto",
    output: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    path_column: str | None = None,
) -> list[Row]:
    """A dict for each `image`, or each `row` of an array. With `output`, they are also written to that CSV file.

    `paths` is an array, or image files, folders, tables of images, or .npy and .npz files. They are prepared as the
    test split was, and refused if their values are on another scale than the training inputs'. One input needs no axis
    for the rows. A dict has the likeliest `class` and the `top` classes' probabilities; or the `labels` that are
    likelier than not and all `probabilities`; or the `numbers`. Several runs, or their folder, are an ensemble.
    """
    where = pick_device(Execution(device).device)
    top = values.integer("top", top, 1)
    table = None if output is None else _checked_output(output, paths)
    model = load_model(run).to(where)
    manifest = Run.all_in(run)[0].manifest()
    settings = FileSettings(layout, path_column=path_column)
    reader = reader_for(manifest, model.input_shape, settings, Provenance.all_in(model))
    target = targets.named(target_of(model))
    results: list[Row] = []
    for inputs in list(reader.all_of(paths)):
        batches = _outputs(model, inputs, where)
        rows = [row for outputs in batches for row in target.decoded(outputs, model.class_names, top)]
        results += (key | row for key, row in zip(inputs.keys, rows, strict=True))
    if table:
        from nago.csv_files import for_spreadsheets

        files.write_bytes(table, for_spreadsheets(list(map(flat_row, results))))
    return results
