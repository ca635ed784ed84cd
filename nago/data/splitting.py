"""Draw so many rows, seeded and by class: validation splits, subsets, and the fifth of a published set."""

import numpy as np

from nago import seeds
from nago.errors import ConfigError
from nago.targets.base import Members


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


def joined(groups: np.ndarray, copies: np.ndarray | None) -> np.ndarray:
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
    groups = joined(groups, copies)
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
