"""Classify image files with a trained run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from nago import files, values
from nago.data import images
from nago.data.listing import list_images
from nago.errors import ConfigError
from nago.settings import Execution
from nago.train.device import pick_device
from nago.train.evaluation import inference_batch
from nago.train.run import MANIFEST, Run
from nago.train.weights import Runs, load_model


def _files(given: object) -> list[Path]:
    """The image files, spelled as they were given."""
    found: list[Path] = []
    for entry in [given] if isinstance(given, str) else values.items(given):
        if (path := values.path("image", entry)).is_dir():
            found += [values.as_typed(path, entry) / name for name in list_images(path, write=False, flat=True).names]
        elif path.exists():
            found.append(values.as_typed(path, entry))
        else:
            raise ConfigError(f"There is no image {path}. Check the path.")
    return found


def predict(
    run: Runs,
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    top: int = 5,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """For each image file, or each one below a folder: its likeliest `class`, and the `top` classes' probabilities.

    Images are prepared as those of the test split were. Several runs, or their folder, predict as an ensemble.
    """
    where = pick_device(Execution(device).device)
    top = values.integer("top", top, 1)
    found = _files(paths)
    model = load_model(run).to(where)
    stored = Run.all_in(run)[0]
    with files.intact(stored.folder / MANIFEST):
        window = images.centre(stored.manifest()["centre_crop"])
    channels, side, _ = model.input_shape
    mean = torch.tensor(model.mean, device=where)
    std = torch.tensor(model.std, device=where)
    if channels not in (1, 3):
        raise ConfigError(f"The network takes {channels} channels, and image files have 1 or 3. Use load_model.")

    def read(path: Path) -> np.ndarray:
        try:
            pixels = images.decode(path, side, window)
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ConfigError(f"Cannot read {path}: {images.why_broken(error)}. Replace it or leave it out.") from error
        return pixels if channels == 3 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]

    results, size = [], inference_batch(model, model.input_shape)
    for batch in (found[start : start + size] for start in range(0, len(found), size)):
        x = torch.from_numpy(np.stack(list(map(read, batch)))).to(where) / 255
        with torch.no_grad():
            best = (
                model(((x - mean) / std).permute(0, 3, 1, 2).contiguous())
                .softmax(1)
                .topk(min(top, len(model.class_names)))
            )
        for path, chances, labels in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            names = [model.class_names[label] for label in labels]
            first = {"image": str(path), "class": names[0], "label": labels[0], "probability": chances[0]}
            results.append(first | {"top": dict(zip(names, chances, strict=True))})
    return results
