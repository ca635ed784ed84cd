"""Read every file of a data set, and say what is there."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from nago.data import cache, cifar
from nago.data.images import decode
from nago.data.sources import Place, Source, load_dataset, split_name


def check_dataset(
    dataset: Source,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    on_image: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """The classes, the usable images of each split and class, and the files that are skipped or broken.

    `on_image` gets the files read so far and the files in all. Nothing is written or downloaded.
    """
    place, labels = Place.of(dataset, data_dir), dict[str, np.ndarray]()
    skipped, others, broken = Counter[str](), list[str](), dict[str, str]()
    if place.kind == "digits" or place.kind in cifar.FILES:
        data = load_dataset(dataset, data_dir=data_dir, split=split)
        names, used, size = data.class_names, data.split, data.image_size
        labels = {key: part.labels[part.rows] for key, part in (("train", data.train), ("test", data.test)) if part}
    else:
        catalog = place.catalog(split_name(split), write=False)
        parts, done = {"train": catalog.train, "test": catalog.test()}, 0
        names, used, size = catalog.train.class_names, catalog.split, place.image_size(catalog.train, write=False)
        for key, part in parts.items():
            usable = np.ones(len(part), bool)
            for row, result in enumerate(cache.decoding(part, lambda path: decode(path, 8))):
                if isinstance(result, str):
                    usable[row], broken[str(part.folder / part.names[row])] = False, result
                if on_image:
                    on_image(done := done + 1, sum(map(len, parts.values())))
            labels[key] = part.labels[usable]
        for part in {part.folder: part for part in parts.values()}.values():
            skipped.update(part.skipped)
            others += [str(part.folder / name) for name in part.other_images]
    counts = {key: np.bincount(found, minlength=len(names)).tolist() for key, found in labels.items()}
    return {
        "dataset": place.name,
        "split": used,
        "image_size": size,
        "classes": list(names),
        "images": {key: sum(found) for key, found in counts.items()},
        "counts": {key: dict(zip(names, found, strict=True)) for key, found in counts.items()},
        "skipped": dict(skipped),
        "other_images": others,
        "broken": broken,
    }
