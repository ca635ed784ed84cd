"""Find images that are nearly the same, such as neighbouring frames, in a time that grows with their number.

Two images of one class are near copies if their thumbnails correlate, and so do the ways in which they differ from the
class's mean. Without the second test, all well-aligned images of a class, such as digits, would pass.
"""

import logging

import numpy as np
from PIL import Image

from nago.core import seeds

SIDE = 8
LENGTH = 3 * SIDE * SIDE
_CORRELATION = 0.9
_ORDERS, _BITS, _NEIGHBOURS = 16, 24, 8
"""Inputs are sorted by so many random hashes of so many bits, and each is compared with so many that follow it."""
_MOST_OF_A_CLASS, _MOST_OF_ALL = 0.9, 1 / 3
"""A cluster with a larger share would leave a split too little to hold out, and is not kept together."""
log = logging.getLogger(__name__)


def _shrinking(length: int) -> np.ndarray:
    """(SIDE, length): the weights that average a line of pixels into SIDE."""
    edges = np.linspace(0, length, SIDE + 1)[:, None]
    return np.diff(np.clip(edges - np.arange(length), 0, 1), axis=0) * SIDE / length


def thumbnails(images: np.ndarray) -> np.ndarray:
    """int8 (count, LENGTH), without brightness and contrast. Those of signals and tiny images are 0, and match none."""
    count, height, width, channels = images.shape
    if min(height, width) < SIDE:
        return np.zeros((count, LENGTH), np.int8)
    planes = np.moveaxis(images[..., np.linspace(0, channels - 1, min(3, channels)).round().astype(int)], 3, 1)
    small = (_shrinking(height) @ planes @ _shrinking(width).T)[:, np.arange(3) % planes.shape[1]]
    rows = (small - small.mean((2, 3), keepdims=True)).reshape(count, LENGTH)
    largest = np.abs(rows).max(1, keepdims=True)
    is_flat = largest <= 1e-12 * np.abs(small).max((1, 2, 3))[:, None]
    return np.asarray((127 * rows / np.where(is_flat, np.inf, largest)).round(), np.int8)


def thumbnail(image: Image.Image) -> np.ndarray:
    reduced = image.reduce(max(1, min(image.size) // (8 * SIDE)))
    return np.asarray(thumbnails(np.asarray(reduced)[None])[0])


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-3))


def _pairs(small: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(2, pairs) of rows. Similar rows fall on the same side of most random planes, and so sort near each other."""
    from scipy import sparse

    plain = _unit(small.astype(np.float32))
    members = sparse.csr_array((np.ones(len(classes), np.float32), (classes, np.arange(len(classes)))))
    own = _unit(plain - ((members @ plain) / np.maximum(members.sum(1), 1)[:, None])[classes])
    found = [np.empty((2, 0), np.int64)]
    for planes in seeds.stream(0, "near copies").standard_normal((_ORDERS, LENGTH, _BITS), np.float32):
        order = np.lexsort(((own @ planes > 0) @ 2 ** np.arange(_BITS), classes))
        ordered = own[order]
        for step in range(1, min(_NEIGHBOURS + 1, len(order))):
            places = np.flatnonzero(np.einsum("ij,ij->i", ordered[:-step], ordered[step:]) > _CORRELATION)
            first, second = order[places], order[places + step]
            is_near = np.einsum("ij,ij->i", plain[first], plain[second]) > _CORRELATION
            found.append(np.stack([first, second])[:, is_near & (classes[first] == classes[second])])
    return np.concatenate(found, axis=1)


def clusters(keys: np.ndarray, small: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each input, the key of one among those that near copies link it to. The order of the inputs has no say."""
    from scipy import sparse

    distinct, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    if not small.any():
        return keys
    classes = classes[firsts]
    pairs = _pairs(small[firsts], classes)
    links = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(len(distinct),) * 2)
    numbers = sparse.csgraph.connected_components(links, directed=False)[1]
    sizes = np.bincount(numbers)[numbers]
    most = np.minimum(_MOST_OF_A_CLASS * np.bincount(classes)[classes], _MOST_OF_ALL * len(classes))
    is_all = (sizes > 1) & (sizes > most)
    if is_all.any():
        log.warning(
            f"{is_all.sum():,} images are near copies of too many others for a split to keep them apart. "
            "Scores on them say little about new images. Add other scenes, or give a test split of your own."
        )
    return np.asarray(np.where(is_all, distinct, representatives(distinct, numbers))[places])


def representatives(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For each key, one of those with its number. Their lower halves pick it, so it is as likely to be small."""
    order = np.lexsort((keys, keys.astype(np.uint32), numbers))
    return np.asarray(keys[order[np.searchsorted(numbers[order], numbers)]])
