"""Which side of a split an input lies on.

Each input has a 64-bit key that follows from its content alone, so copies share one. The test split follows from those
keys, or from groups. Validation splits and subsets are drawn by a seed, class by class.

Stored work keeps the rules of its data version. Before version 3, the test split was exactly a fifth of each class, by
the order of the files. Copies across a user's own splits were kept, images were cropped to their centre square, and
those of mixed sizes or over 4,096 pixels trained at 224 px. Version 1 also split copies like any other image, knew no
validation folder, read all files with 8 bits, and left out those with a damaged EXIF block.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nago import targets
from nago.core import seeds
from nago.core.errors import ConfigError
from nago.data import near_copies
from nago.targets.base import Members

DATA_VERSION = 3
"""How data are read and split. Stored work keeps the version that it began with, and so its splits."""
BY_CONTENT = 3
"""From this data version on, a user's inputs are split by their content, kept whole, and checked more strictly."""
_CHUNK_VALUES = 2**22
UNKNOWN = 0
"""The key of a file that is broken, or was never decoded."""
_FIFTH = np.uint64(2**64 // 5)


def chunks(inputs: np.ndarray, share: float = 1) -> Iterator[tuple[int, np.ndarray]]:
    """Each run of rows, with the number of its first, so that a mapped array is never in memory at once.

    `share` makes them smaller, for work that takes several copies.
    """
    step = max(1, int(share * _CHUNK_VALUES) // inputs[0].size)
    return ((start, inputs[start : start + step]) for start in range(0, len(inputs), step))


def checksum(content: bytes) -> int:
    """64 bits of a hash, by which files and images are told apart."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def image_key(width: int, height: int, pixels: bytes) -> int:
    return checksum(str((width, height)).encode() + pixels)


def _plain_rows(chunk: np.ndarray) -> Iterator[np.ndarray]:
    """Each row as uint8 if it holds 8-bit levels, whole or divided by 255, and otherwise as float64."""
    if chunk.dtype == np.uint8:
        yield from chunk
        return
    exact = chunk.astype(np.float64, order="C") + 0.0  # No negative zero.
    tolerance = max(2e-7, np.finfo(chunk.dtype).eps / 2) if chunk.dtype.kind == "f" else 0
    for row, low, high in zip(exact, exact.min((1, 2, 3)), exact.max((1, 2, 3)), strict=True):
        if low >= 0 and high <= 255:
            scaled = 255 * row if high <= 1 and tolerance else row
            levels = scaled.round()
            if (np.abs(scaled - levels) <= (tolerance if scaled is not row else 0) * levels).all():
                row = levels.astype(np.uint8)
        yield row


def of_array(inputs: np.ndarray) -> np.ndarray:
    """For (count, height, width, channels). 8-bit images get the keys that they would have as files."""
    _, height, width, channels = inputs.shape
    keys = np.empty(len(inputs), np.uint64)
    for start, chunk in chunks(inputs, share=1 if inputs.dtype == np.uint8 else 1 / 8):
        for index, row in enumerate(_plain_rows(chunk), start):
            is_grey = channels == 1 and row.dtype == np.uint8
            keys[index] = image_key(width, height, (row.repeat(3, 2) if is_grey else row).tobytes())
    return keys


def of_groups(groups: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """For each row the key of its group's name. Without names, the numbers in `groups` are those."""
    found, places = np.unique(groups, return_inverse=True)
    spelled = (names[number] if names else str(number) for number in found.tolist())
    return np.array([checksum(name.encode(errors="surrogatepass")) for name in spelled], np.uint64)[places]


class Keys:
    """Those of all `inputs`, and their thumbnails. They are computed when first asked for, unless they are `known`."""

    def __init__(self, inputs: object, known: np.ndarray | None = None, small: np.ndarray | None = None) -> None:
        self.inputs = inputs
        self._known = known
        self._small = small

    def all(self) -> np.ndarray:
        if self._known is None:
            assert isinstance(self.inputs, np.ndarray)
            self._known = of_array(self.inputs)
        return self._known

    def thumbnails(self) -> np.ndarray:
        if self._small is None and isinstance(self.inputs, np.ndarray):
            self._small = np.concatenate([near_copies.thumbnails(part) for _, part in chunks(self.inputs, 1 / 8)])
        return np.zeros((len(self.all()), 1), np.int8) if self._small is None else self._small


def _class_ranks(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions shuffled, each one's rank within its class, and the size of that class."""
    order = seeds.stream(seed, "split").permutation(len(labels))
    counts = np.bincount(labels)
    places = np.empty(len(labels), int)
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    places[np.argsort(labels[order], kind="stable")] = np.arange(len(labels)) - starts
    return order, places, counts[labels[order]]


def _marked(positions: np.ndarray, count: int) -> np.ndarray:
    marks = np.zeros(count, bool)
    marks[positions] = True
    return marks


def stratified(labels: np.ndarray, seed: int) -> np.ndarray:
    """The positions in an order of which every start gives each class its share."""
    order, places, sizes = _class_ranks(labels, seed)
    return order[np.argsort((places + 0.5) / sizes, kind="stable")]


def _firsts(labels: np.ndarray) -> np.ndarray:
    """Marks the first image of each class."""
    return _marked(np.unique(labels, return_index=True)[1], len(labels))


def training_subset(labels: np.ndarray, count: int, seed: int, members: Members | None = None) -> np.ndarray:
    """Marks `count` images: one of each class, by default of `labels`, while they last, and then each one's share."""
    order = stratified(labels, seed)
    rows, classes = members or (np.arange(len(labels)), labels)
    places = np.argsort(order)[rows]
    by_place = np.argsort(places, kind="stable")
    is_first = _marked(places[by_place][_firsts(classes[by_place])], len(labels))
    return _marked(order[np.argsort(~is_first, kind="stable")][:count], len(labels))


def four_fifths(labels: np.ndarray, copies: np.ndarray | None = None, groups: np.ndarray | None = None) -> np.ndarray:
    """Marks four fifths of each class, rounded down. No run's seed changes which.

    Images with the same number in `copies` are copies of each other. 0 stands for unknown. With `groups`, the shares
    are only as near as whole groups allow.
    """
    if groups is not None:
        return ~whole_groups(labels, groups, copies, len(labels) / 5, seed=0)
    order, places, sizes = _class_ranks(labels, 0)
    held = _marked(order[places >= np.maximum(1, sizes * 4 // 5)], len(labels))
    if copies is None:
        return ~held
    return ~_together(labels, held, order[::-1], _groups(labels, held, copies))


def validation_split(labels: np.ndarray, copies: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Marks `count` images, or nearly so if copies allow no better. The last image of a class is taken last."""
    order = stratified(labels, seed)
    lasts = _firsts(labels[order][::-1])[::-1]
    order = order[np.argsort(lasts, kind="stable")]
    held = _marked(order[:count], len(labels))
    if not (groups := _groups(labels, held, copies)):
        return held
    held = _together(labels, held, order, groups)
    # Single images of other classes make up for a class whose groups missed its share.
    singles = order[~np.isin(order, np.concatenate(groups))]
    missing = count - held.sum()
    if missing < 0:
        held[singles[held[singles]][missing:]] = False
    else:
        spare = singles[~held[singles]][::-1]
        trained_in_groups = labels[~held & ~_marked(singles, len(labels))]
        needed = _firsts(labels[spare]) & ~np.isin(labels[spare], trained_in_groups)
        held[spare[~needed][::-1][:missing]] = True
    return held


def joined_groups(groups: np.ndarray, copies: np.ndarray | None) -> np.ndarray:
    """The groups numbered from 0, with those that hold copies of one image as one."""
    from scipy import sparse

    groups = np.unique(groups, return_inverse=True)[1]
    if copies is None:
        return groups
    known = groups[copies != 0]
    _, firsts, places = np.unique(copies[copies != 0], return_index=True, return_inverse=True)
    links = sparse.coo_array((np.ones(len(known)), (known, known[firsts][places])), shape=(groups.max() + 1,) * 2)
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1][groups])


def whole_groups(
    labels: np.ndarray,
    groups: np.ndarray,
    copies: np.ndarray | None,
    count: float,
    seed: int,
    allowed: np.ndarray | None = None,
) -> np.ndarray:
    """Marks about `count` images in whole groups, of the `allowed` ones, and never all that a class has.

    In a seeded order, each group is taken if that brings the classes' counts nearer to their shares. Where none does,
    the one that misses them least is taken.
    """
    groups = joined_groups(groups, copies)
    sizes = np.bincount(labels)
    shares = (sizes * count / len(labels)).tolist()
    members: list[dict[int, int]] = [{} for _ in range(groups.max() + 1)]
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        members[group][label] = members[group].get(label, 0) + 1
    held = [0] * len(sizes)

    def error_added(group: int) -> float:
        """To the sum of squared differences between the counts and the shares."""
        if any(held[label] + more == sizes[label] for label, more in members[group].items()):
            return np.inf
        return float(sum(more * (more + 2 * (held[label] - shares[label])) for label, more in members[group].items()))

    order = seeds.stream(seed, "split").permutation(len(members))
    order = order if allowed is None else order[np.isin(order, groups[allowed])]
    taken = []
    for group in order.tolist():
        if error_added(group) < 0:
            taken.append(group)
            for label, more in members[group].items():
                held[label] += more
    if not taken and error_added(nearest := min(order.tolist(), key=error_added)) < np.inf:
        taken.append(nearest)
    if not taken:
        raise ConfigError(no_group_to_hold(len(order)))
    return np.isin(groups, taken)


def no_group_to_hold(groups: int) -> str:
    return (
        f"No group of the {groups:,} can be held out, since a class would have no training images. Groups that hold "
        "copies of one image count as one. Give more groups for each class, or splits of your own."
    )


def copy_groups(copies: np.ndarray) -> list[np.ndarray]:
    """The positions of each image that occurs more than once, ordered by the first of them."""
    keys, counts = np.unique(copies, return_counts=True)
    repeated = (counts > 1) & (keys != 0)
    positions = np.flatnonzero(np.isin(copies, keys[repeated]))
    positions = positions[np.argsort(copies[positions], kind="stable")]
    return sorted(np.split(positions, np.cumsum(counts[repeated]))[:-1], key=lambda group: group[0])


def _groups(labels: np.ndarray, held: np.ndarray, copies: np.ndarray) -> list[np.ndarray]:
    """The groups of copies that fit on one side or the other."""
    sizes = np.bincount(labels)
    shares = np.bincount(labels[held], minlength=len(sizes))
    groups = []
    for group in copy_groups(copies):
        counts = np.bincount(labels[group], minlength=len(sizes))
        if (counts <= shares).all() or (counts <= sizes - shares).all():
            groups.append(group)
    return groups


def _together(labels: np.ndarray, held: np.ndarray, order: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """`held`, changed so that it divides no group. Single images, taken in `order`, restore each class's count."""
    sizes = np.bincount(labels)
    shares = np.bincount(labels[held], minlength=len(sizes))
    is_single = np.ones(len(labels), bool)
    for group in groups:
        is_single[group] = False
    singles = np.bincount(labels[is_single], minlength=len(sizes))
    ranks = np.argsort(order)
    groups = sorted(groups, key=lambda group: ranks[group[0]])
    result = np.zeros(len(labels), bool)
    room = shares.copy()
    # A group follows its first image. More follow where single images are too few, and one may overfill an empty share.
    for may_overfill in False, True:
        for group in groups:
            counts = np.bincount(labels[group], minlength=len(sizes))
            is_short = (counts > 0) & (room > singles)
            if may_overfill:
                is_empty = is_short & (room == shares) & (singles == 0)
                is_taken = is_empty.any() and (counts < sizes - shares + room)[counts > 0].all()
            else:
                is_taken = (held[group[0]] or is_short.any()) and (counts <= room).all()
            if is_taken and not result[group[0]]:
                result[group] = True
                room -= counts
    candidates = order[is_single[order]]
    candidates = candidates[np.argsort(labels[candidates], kind="stable")]
    places = np.arange(len(candidates)) - np.repeat(np.cumsum(singles) - singles, singles)
    result[candidates[places < room[labels[candidates]]]] = True
    return result


def held_out_side(labels: np.ndarray, keys: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Marks the inputs whose key lies in the lowest fifth of all possible keys, or else whose group's key does.

    Chance may leave a small class on one side. So each keeps at least half for training, and gets a test input if it
    can spare one. Only there can one input move another.
    """
    from scipy import sparse

    known = np.flatnonzero(keys != UNKNOWN)
    marks = np.zeros(len(keys), bool)
    if not len(known):
        return marks
    units = units_of(keys[known], None if groups is None else groups[known])
    unit_keys, places = np.unique(units, return_inverse=True)
    rows, classes = targets.of_labels(labels).members(labels[known])
    rows = np.concatenate([rows, np.arange(len(known))])
    classes = np.concatenate([classes + 1, np.zeros(len(known), np.int64)])  # The first column counts all inputs.
    counts = sparse.csr_array((np.ones(len(rows), np.int64), (places[rows], classes)))
    held = _balanced(counts, unit_keys < _FIFTH)
    if groups is not None and not held.any():
        raise ConfigError(no_group_to_hold(len(unit_keys)))
    marks[known] = held[places]
    return marks


def units_of(keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each input, the key that decides its side. Groups that share a copy go by one of theirs."""
    return keys if groups is None else near_copies.representatives(groups, joined_groups(groups, keys))


def _balanced(counts: Any, held: np.ndarray) -> np.ndarray:
    """`counts` is a sparse (units, classes), with the units in the order of their keys."""
    by_unit, by_class = counts.tocsr(), counts.tocsc()
    totals = by_unit.sum(0)
    taken = by_unit.T @ held.astype(np.int64)

    def of_unit(unit: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(by_unit.indptr[unit], by_unit.indptr[unit + 1])
        return by_unit.indices[span], by_unit.data[span]

    def of_class(label: int) -> np.ndarray:
        return np.sort(by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]])

    def move(unit: int) -> None:
        classes, inputs = of_unit(unit)
        taken[classes] += -inputs if held[unit] else inputs
        held[unit] = not held[unit]

    def take_first(units: np.ndarray, most: np.ndarray) -> None:
        for unit in units:
            classes, inputs = of_unit(unit)
            if (taken[classes] + inputs <= most[classes]).all():
                return move(unit)

    halves = totals // 2
    for label in np.flatnonzero(taken > halves).tolist():
        for unit in of_class(label)[::-1]:
            if held[unit] and taken[label] > halves[label]:
                move(unit)
    for label in np.flatnonzero((taken == 0) & (halves > 0))[::-1].tolist():
        if not taken[label]:
            take_first(of_class(label), halves)
    if not held.any():
        take_first(of_class(0), totals - 1)
    return held


def are_copies(keys: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Marks the training inputs that val or test holds too, and those of val that test does."""
    marks = {}
    scored = np.empty(0, np.uint64)
    for part in "test", "val", "train":
        if part in keys:
            marks[part] = np.isin(keys[part], scored) & (keys[part] != UNKNOWN)
            scored = scored if part == "train" else np.concatenate([scored, keys[part]])
    if (marks["train"] | (keys["train"] == UNKNOWN)).all() and marks["train"].any():
        raise ConfigError(
            "Every training input is a copy of a test or validation input, so none is left to train on. Give splits "
            "that differ, or only one, of which a fifth is then held out."
        )
    return marks


def copies_note(count: int) -> tuple[str, ...]:
    """For `Dataset.left_out`."""
    return (f"{count:,} copies of test or validation inputs",) if count else ()


def validation_side(
    labels: np.ndarray, keys: np.ndarray, groups: np.ndarray | None, count: int, seed: int, is_barred: np.ndarray
) -> np.ndarray:
    """Marks about `count` inputs, none of which `is_barred`. Copies and groups stay whole, and every class trains."""
    target = targets.of_labels(labels)
    strata = target.strata(labels)
    units = keys if groups is None else joined_groups(groups, keys)

    def drawn(allowed: np.ndarray) -> np.ndarray:
        if groups is not None:
            return whole_groups(strata, groups, keys, count, seed, allowed)
        held = allowed.copy()
        if allowed.sum() > count:
            held[allowed] = validation_split(strata[allowed], keys[allowed], count, seed)
        return held

    held = drawn(np.ones(len(keys), bool))
    if (held & (is_avoided := np.isin(units, units[is_barred]))).any():
        held = ~is_avoided if is_avoided.all() else drawn(~is_avoided)
    rows, classes = target.members(labels)
    is_lost = ~np.isin(classes, classes[~held[rows]])
    held[rows[is_lost][np.unique(classes[is_lost], return_index=True)[1]]] = False
    is_divided = np.isin(units, units[~held]) & ((keys != UNKNOWN) | (groups is not None))
    return np.asarray(held & ~is_divided)
