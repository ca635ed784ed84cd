"""Make a data set of arrays: given in Python, stored in an .npz file, or drawn from a torch Dataset."""

import logging
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nago import values
from nago.data import splitting
from nago.data.dataset import HELD_OUT, Dataset, Split
from nago.data.images import shown
from nago.data.names import listed
from nago.errors import ConfigError, printable, show
from nago.settings.recipe import AUGMENTS

LAYOUTS = ("nhwc", "nchw", "nhw")
MAX_NPZ_BYTES = 2**35
NAMES = tuple(f"{kind}_{part}" for part in ("train", "val", "test") for kind in "xy")
_FEW_CHANNELS = 4
_CHUNK_VALUES = 2**22
log = logging.getLogger(__name__)


def _array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} is no array of one shape and type: {error}") from error


def _layout(images: np.ndarray, layout: str | None) -> str:
    if layout is not None:
        return values.choice("layout", layout, LAYOUTS)
    if images.ndim != 4:
        return "nhw"
    is_first = images.shape[1] <= _FEW_CHANNELS
    is_last = images.shape[3] <= _FEW_CHANNELS
    if is_first == is_last:
        raise ConfigError(
            f"x_train has the shape {images.shape}, whose channels could come first or last. Say which, with "
            'layout="nchw" or "nhwc" in nago.Dataset.from_arrays.'
        )
    return "nchw" if is_first else "nhwc"


def _channels_last(name: str, images: np.ndarray, layout: str) -> np.ndarray:
    if images.ndim != len(layout) or not images.size:
        raise ConfigError(f"{name} has the shape {images.shape}, which does not hold images as {layout}.")
    turned = images[..., None] if layout == "nhw" else np.moveaxis(images, layout.index("c"), 3)
    if turned.shape[1] != turned.shape[2]:
        raise ConfigError(
            f"{name} holds images of {turned.shape[1]}x{turned.shape[2]} px. Pad or crop them to squares."
        )
    return turned


def _eight_bits(name: str, images: np.ndarray, scale: int) -> np.ndarray:
    """`images` times `scale` as uint8, if that loses nothing."""
    if images.dtype == np.uint8 and scale == 1:
        return np.ascontiguousarray(images)
    result = np.empty(images.shape, np.uint8)
    step = max(1, _CHUNK_VALUES // images[0].size)
    tolerance = 0.1 if images.dtype == np.float16 else 1e-3
    for start in range(0, len(images), step):
        levels = images[start : start + step].astype(np.float64) * scale
        nearest = np.clip(levels, 0, 255).round()
        if not (fits := np.abs(levels - nearest) <= tolerance).all():
            place = np.unravel_index(fits.argmin(), fits.shape)
            raise ConfigError(
                f"{name}[{start + place[0]}] holds {levels[place] / scale:g}. Pixels must fit 8 bits: whole numbers "
                "up to 255, or those divided by 255. Give them without normalising, which training does."
            )
        result[start : start + step] = nearest
    return result


def _labels(name: str, labels: np.ndarray, count: int) -> np.ndarray:
    """As whole numbers or as text."""
    if labels.shape not in ((count,), (count, 1)):
        remedy = " For one-hot labels, give their argmax." if labels.ndim == 2 else ""
        raise ConfigError(
            f"{name} has the shape {labels.shape}, and needs one entry for each of {count} images.{remedy}"
        )
    labels = labels.reshape(count)
    if labels.dtype.kind == "O":
        is_text = np.array([isinstance(label, str) for label in labels])
        if is_text.any() and not is_text.all():
            raise ConfigError(f"{name}[{is_text.argmin()}] is {show(labels[is_text.argmin()])}, but others are text.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "US":
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "biuf":
        raise ConfigError(f"{name} must hold text or whole numbers, and not {labels.dtype}.")
    if labels.dtype.kind == "f" and not (is_whole := np.isfinite(labels) & (labels == labels.round())).all():
        row = is_whole.argmin()
        raise ConfigError(f"{name}[{row}] is {labels[row]:g}. Give text or whole numbers.")
    return labels.astype(np.int64)


def _indices(name: str, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The place of each label among the sorted `classes`."""
    if labels.dtype.kind != classes.dtype.kind:
        raise ConfigError(
            f"{name} must hold {'text' if classes.dtype.kind == 'U' else 'whole numbers'}, as classes do."
        )
    if (strange := ~np.isin(labels, classes)).any():
        row = strange.argmax()
        raise ConfigError(
            f"{name}[{row}] is {show(labels[row].item())}, but the classes are {listed(classes.tolist())}."
        )
    return np.searchsorted(classes, labels)


def _pairs(given: Mapping[str, Any], layout: str | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The images and labels of each split that is given. The training images decide the layout and the scale."""
    arrays = {name: _array(name, value) for name, value in given.items() if value is not None}
    pairs = {}
    scale = 1
    for part in "train", "val", "test":
        x, y = f"x_{part}", f"y_{part}"
        if part != "train" and x not in arrays and y not in arrays:
            continue
        if lacking := [name for name in (x, y) if name not in arrays]:
            raise ConfigError(f"{lacking[0]} is missing. Give both {x} and {y}.")
        if arrays[x].dtype.kind not in "biuf":
            raise ConfigError(f"{x} must hold numbers, and not {arrays[x].dtype}.")
        if arrays[x].shape[1:] != arrays["x_train"].shape[1:]:
            raise ConfigError(f"{x} has the shape {arrays[x].shape}, but x_train {arrays['x_train'].shape}.")
        images = _channels_last(x, arrays[x], _layout(arrays["x_train"], layout))
        if part == "train" and images.dtype.kind in "bf" and np.fmax.reduce(images, axis=None) <= 1:
            scale = 255
        pairs[part] = _eight_bits(x, images, scale), _labels(y, arrays[y], len(images))
    return pairs


def from_arrays(
    given: Mapping[str, Any],
    name: str = "arrays",
    layout: str | None = None,
    groups: Any = None,
    class_names: Sequence[str] | None = None,
    augment: str = "shift",
) -> Dataset:
    """`given` has some of NAMES. `Dataset.from_arrays` describes the rest."""
    augment = values.choice("augment", augment, AUGMENTS)
    pairs = _pairs(given, layout)
    classes = np.unique(pairs["train"][1]) if class_names is None else np.arange(len(class_names))
    if len(classes) < 2:
        raise ConfigError(f"y_train has only the class {listed(classes.tolist())}. Give at least two.")
    if groups is not None:
        groups = np.unique(_labels("groups", _array("groups", groups), len(pairs["train"][0])), return_inverse=True)[1]
    splits = {
        part: Split(
            x, _indices(f"y_{part}", y, classes), origin=f"x_{part}", groups=groups if part == "train" else None
        )
        for part, (x, y) in pairs.items()
    }
    train = splits.pop("train")
    if splits:
        test = splits.pop("test" if "test" in splits else "val")
        split = "given"
    else:
        kept = splitting.four_fifths(train.labels, train.copies(), groups)
        train, test = train.pick(kept), train.pick(~kept)
        split = HELD_OUT
    names = list(map(str, classes)) if class_names is None else class_names
    return Dataset(train, test or None, names, name, split, augment=augment, validation=splits.get("val"))


def read_npz(path: Path) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_NPZ_BYTES // 2**30} GiB")
        with np.load(path, allow_pickle=False) as stored:
            names = {key: values.find(key, NAMES) for key in stored.files}
            given = {name: stored[key] for key, name in names.items() if name}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Save plain arrays of numbers or text with numpy.savez."
        raise ConfigError(printable(f"{path} cannot be read: {error}. {remedy}")) from error
    if "x_train" not in given or len(given) < sum(map(bool, names.values())):
        raise ConfigError(f"{printable(path)} holds {listed(list(names))}. It needs one each of x_train and y_train.")
    if unused := [key for key, name in names.items() if not name]:
        log.warning(f"These arrays in {printable(path)} are unused: {listed(unused)}.")
    try:
        return from_arrays(given, path.name)
    except ConfigError as error:
        raise ConfigError(f"{printable(path)}: {error}") from error


def _pixels(name: str, image: Any) -> np.ndarray:
    if not isinstance(image, Image.Image):
        return _array(name, image)
    return np.asarray(image if image.mode == "L" else shown(image, strict=False))


def drawn(part: str, dataset: Any) -> dict[str, Any]:
    """The arrays of one split, from a torch Dataset of (image, label) pairs."""
    is_indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
    images: list[np.ndarray] = []
    labels = []
    for row, item in enumerate(map(dataset.__getitem__, range(len(dataset))) if is_indexed else dataset):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ConfigError(f"{part}[{row}] must be a pair of an image and a label, but is {show(item)}.")
        images.append(_pixels(f"{part}[{row}]", item[0]))
        labels.append(_array(f"{part}[{row}]", item[1]))
        if images[row].shape != images[0].shape:
            raise ConfigError(f"{part}[{row}] has the shape {images[row].shape}, but {part}[0] {images[0].shape}.")
    return {f"x_{part}": images, f"y_{part}": labels}
