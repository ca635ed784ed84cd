"""Find a data set by its name, its folder or its file, and have its format load, describe or check it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nago import targets
from nago.core import files, migrations, sizes, values
from nago.core.errors import ConfigError, unknown
from nago.core.registry import Registry, is_built_in, subclass_fault
from nago.core.sizes import Size
from nago.data.dataset import HELD_OUT, OFFICIAL, DataInfo, Dataset
from nago.data.formats import cifar, mnist, published
from nago.data.formats.arrays import MedMnist, NumpyFiles
from nago.data.formats.base import Format, Loader, OnImage, Place, Source, at_size
from nago.data.formats.images import CsvTables, ImageFolders, ParquetTables
from nago.data.formats.published import BUILT_IN, DOWNLOADED, PUBLISHED, SmallSets
from nago.data.formats.signals import SignalTables, TsFiles, UcrTables
from nago.data.images import SUFFIXES
from nago.data.listing import holds_images, subfolders
from nago.data.splitting import DATA_VERSION
from nago.settings import FileSettings

_Class = TypeVar("_Class", bound=type)
FORMATS: Registry[type] = Registry(
    "format",
    "nago.formats",
    lambda new, name: subclass_fault(new, Format),
    {
        "medmnist": MedMnist,
        "numpy": NumpyFiles,
        "ts": TsFiles,
        "ucr": UcrTables,
        "signals": SignalTables,
        "csv": CsvTables,
        "parquet": ParquetTables,
    },
)


def register_format(name: str) -> Callable[[_Class], _Class]:
    """Make a subclass of `ArrayFormat` known, so that `--dataset` and `predict` take its files."""
    return FORMATS.register(name)


def _formats() -> list[Format]:
    """Those of plug-ins come first, and then ours in their order."""
    return [
        kind()
        for kind in sorted(map(FORMATS.get, {**FORMATS.entries, **dict.fromkeys(FORMATS.names())}), key=is_built_in)
    ]


def format_of(path: Path) -> Format:
    """What no other format holds is taken for images."""
    return next((one for one in _formats() if one.holds(path)), ImageFolders())


def locate(dataset: object) -> str | Path:
    """A built-in name, or an existing folder or file. Text that could be either is refused."""
    path, name = values.path("dataset", dataset), values.find(dataset, BUILT_IN)
    if name in PUBLISHED and path.is_dir() and (published.recognise(path) or [None])[0] == name:
        return path
    if name in mnist.CLASSES and path.is_dir() and holds_images(path):
        return path
    if name and path.is_dir() and any(file.suffix.lower() in SUFFIXES for file in _samples(path)):
        if name in PUBLISHED and name not in cifar.FILES:  # The folder is meant.
            return path
        raise ConfigError(
            f"{dataset} is both a built-in data set and a folder of images here. Write ./{dataset} for the folder, "
            "or run from another folder for the built-in one."
        )
    if name or path.is_dir():
        return name or path
    if format_of(path).holds(path):
        return path
    if path.exists():
        suffixes = ", ".join(dict.fromkeys(suffix for one in _formats() for suffix in one.suffixes))
        raise ConfigError(
            f"The data set {values.as_typed(path, str(dataset))} is a file, but none of {suffixes}. Convert it to one, "
            "unpack it and give the folder, or load its format by --plugin."
        )
    raise unknown("data set", str(dataset), BUILT_IN, f"There is no folder or file {path.absolute()} either.")


def _samples(path: Path) -> list[Path]:
    return [file for pattern in ("*/*", "*/*/*") for file, _ in zip(path.glob(pattern), range(100), strict=False)]


def file_settings(reading: Mapping[str, Any]) -> FileSettings:
    return FileSettings.among(values.keywords("data setting", reading, vars(FileSettings())))


def find_place(dataset: Source, data_dir: Source | None, **reading: Any) -> Place:
    """Refuses those of the FileSettings in `reading` that its format would ignore."""
    settings = file_settings(reading)
    place = replace(_found(dataset, data_dir), settings=settings)
    for key in settings.given().keys() - {"target", *place.format.settings}:
        users = [name for name, kind in {"image": ImageFolders, **FORMATS.entries}.items() if key in kind().settings]
        raise ConfigError(f"{key} has no effect on {place.name}. It is for {' and '.join(users)} files. Leave it out.")
    if (
        targets.named(settings.target).stored_name
        and "target" not in place.format.settings
        and not settings.label_pattern
    ):
        raise ConfigError(f"{place.name} has classes. For the target {settings.target}, give a table or arrays.")
    return place


def _found(dataset: Source, data_dir: Source | None) -> Place:
    if isinstance(source := locate(dataset), Path):
        if source.is_dir() and (known := published.recognise(source)):
            kind, folder = known
            return Place(kind, _published_format(kind), kind, folder, source, dataset)
        name = source.name if source.is_file() else source.resolve().name
        return Place(name, format_of(source), None, source, source, dataset)
    root = files.cache_folder() / "downloads" if data_dir is None else values.path("data_dir", data_dir)
    typed = data_dir or root
    found = None if source == "digits" else published.find(source, root)
    if found or source == "digits":
        return Place(source, _published_format(source), source, found, root, typed)
    # A copy that was sorted into train/<class>/ and test/<class>/, or into class folders alone.
    homes = [home for home in published.places(source, root) if data_dir and home.is_dir()]
    copy = next(filter(_has_class_folders, homes), None)
    layout = format_of(copy) if copy else _published_format(source)
    return Place(source, layout, None, copy, root, typed, is_sorted_copy=True)


def _published_format(name: str) -> Format:
    return SmallSets() if name in ("digits", *DOWNLOADED) else ImageFolders()


def _has_class_folders(home: Path) -> bool:
    """Only a split shows that a data directory holds this one set. A folder named for the set needs none."""
    named = values.find(home.resolve().name, BUILT_IN) and any(f.suffix.lower() in SUFFIXES for f in _samples(home))
    return bool(named or ((home / "train").is_dir() and subfolders(home / "train")))


def split_name(split: object) -> str | None:
    return None if split is None else values.choice("split", split, (OFFICIAL, HELD_OUT))


def version_of(splits_of: Source | None) -> int | None:
    """The data version of the run or study that the setting `splits_of` names."""
    if splits_of is None:
        return None
    version = migrations.data_version(values.path("splits_of", splits_of))
    return values.integer(f"The data_version of {splits_of}", version, 1, DATA_VERSION)


def same_split(dataset: Source | Dataset, data_dir: Source | None, name: str | None, split: str | None) -> str | None:
    """The `split` that earlier work used, if it was on this data set. Another one would test on its training images."""
    again = (
        split in (OFFICIAL, HELD_OUT)
        and not isinstance(dataset, Dataset)
        and find_place(dataset, data_dir).kind == name
    )
    return split if again else None


def _size(image_size: object) -> Size | None:
    return None if image_size is None else sizes.checked("image_size", image_size)


def describe_dataset(
    dataset: Source | Dataset,
    image_size: Size | str | None = None,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    splits_of: Source | None = None,
    **reading: Any,
) -> DataInfo:
    """The shape of a data set, or the published one if it is not on the disk. Nothing is written or downloaded.

    For a large folder that has never been loaded, the number of training images is an estimate.
    """
    return describe_as(version_of(splits_of), dataset, data_dir, image_size, split, **reading)


def describe_as(
    version: int | None,
    dataset: Source | Dataset,
    data_dir: Source | None = None,
    image_size: Size | str | None = None,
    split: str | None = None,
    **reading: Any,
) -> DataInfo:
    """`describe_dataset` under a data version."""
    if isinstance(dataset, Dataset):
        return load_as(version, dataset, image_size=image_size, split=split, **reading).info
    place = find_place(dataset, data_dir, **reading)
    return place.format.describe(Loader(place, split_name(split), _size(image_size)), version or DATA_VERSION)


def load_dataset(
    dataset: Source | Dataset,
    *,
    data_dir: Source | None = None,
    image_size: Size | str | None = None,
    test: bool = True,
    split: str | None = None,
    splits_of: Source | None = None,
    **reading: Any,
) -> Dataset:
    """Load a data set by its name, its folder or its file. Without `test`, the test split is left out.

    A named set is looked for in `data_dir`, by default in the cache, where the CIFARs and MNISTs are downloaded.
    `split` is "official" or "80/20", by default the official one where there is one.
    `splits_of` names a run or a study of an earlier release, to read and split the data as that did.
    `reading` is `layout`, `target`, `path_column`, `label_column`, `group_pattern` and the like, as in `fit`.
    """
    return load_as(version_of(splits_of), dataset, data_dir, image_size, split, test, **reading)


def load_as(
    version: int | None,
    dataset: Source | Dataset,
    data_dir: Source | None = None,
    image_size: Size | str | None = None,
    split: str | None = None,
    test: bool = True,
    **reading: Any,
) -> Dataset:
    """`load_dataset` under a data version: by default the newest, or a Dataset's own."""
    size = _size(image_size)
    split = split_name(split)
    if not isinstance(dataset, Dataset):
        return Loader(find_place(dataset, data_dir, **reading), split, size, test)(version or DATA_VERSION)
    dataset = at_size(dataset.remade(version or dataset.version), size)
    if idle := [key for key, value in file_settings(reading).given().items() if value != dataset.target]:
        raise ConfigError(f"A Dataset has been read already. Give {idle[0]} where it is made.")
    if split:
        raise ConfigError("A Dataset is already split. Leave split out.")
    return dataset if test else replace(dataset, test=None)


def check_dataset(
    dataset: Source,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    image_size: Size | str | None = None,
    on_image: OnImage | None = None,
    splits_of: Source | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The classes, the usable images of each split and class, the copies, and what is skipped, broken or unused.

    `copies` counts the images that repeat another, and `copies_across_splits` the validation and test images that an
    earlier split was given too. `images` is without the `copies_left_out` for that. Training would refuse the files in
    `refused`. `groups` names those of each split, and `near_copies` counts the training images that have one.
    `on_image` gets the files read so far and the files in all. Nothing is written.
    `reading` is as in `load_dataset`. For numbers, `counts` is empty, and `numbers` has their range in training.
    """
    place = find_place(dataset, data_dir, **reading)
    loader = Loader(place, split_name(split), _size(image_size))
    found = place.format.contents(loader, version_of(splits_of) or DATA_VERSION, on_image)
    target = targets.named(place.settings.target)
    known = [keys[keys != 0] for keys in found.keys]
    across = [np.isin(known[index], np.concatenate(known[:index])).sum() for index in range(1, len(known))]
    return {
        "dataset": place.name,
        "split": found.split,
        "image_size": found.image_size,
        "channels": found.channels,
        "classes": list(found.class_names),
        "images": {key: len(labels) for key, labels in found.labels.items()},
        "target": target.name,
        **target.census(found.labels, found.class_names),
        "copies": sum(map(len, known)) - len(np.unique(np.concatenate(known))),
        "copies_across_splits": int(sum(across)),
        "copies_left_out": found.copies_left_out,
        "near_copies": found.near_copies,
        "groups": found.groups,
        "skipped": {},
        "other_images": [],
        "broken": {},
        "refused": {},
        "unused": [],
        "copy_groups": [],
    } | found.files
