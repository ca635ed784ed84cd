"""Which results are better: by one objective, or by Pareto front and crowding as in NSGA-II (Deb et al., 2002)."""

import moocore
import numpy as np


def _crowding(front: np.ndarray) -> np.ndarray:
    """The room around each point of a front. Its ends have infinite room, and the repeats of a point none."""
    points, first = np.unique(front, axis=0, return_index=True)
    room = np.zeros(len(front))
    for column in points.T:
        order = np.argsort(column, kind="stable")
        if span := np.ptp(column):
            room[first[order[1:-1]]] += (column[order[2:]] - column[order[:-2]]) / span
            room[first[order[[0, -1]]]] = np.inf
    return room


def best_first(losses: np.ndarray) -> list[int]:
    """The rows of (trials, objectives), lower being better. Ties go to the first objective, then to the earlier row.

    A row that is not finite ranks last, so a diverged run is never promoted ahead of a finished one.
    """
    finite = np.isfinite(losses).all(1)
    fronts, room = np.where(finite, 0, len(losses)), np.zeros(len(losses))
    if losses.shape[1] > 1 and finite.any():
        fronts[finite] = moocore.pareto_rank(losses[finite])
        for front in np.unique(fronts[finite]):
            room[fronts == front] = _crowding(losses[fronts == front])
    return list(map(int, np.lexsort((losses[:, 0], -room, fronts))))


def non_dominated(losses: np.ndarray) -> np.ndarray:
    """Marks the finite rows that no other beats in one objective without losing in another. Equal rows both count."""
    if losses.shape[1] == 1 or not len(losses):
        return np.asarray(losses[:, 0] <= losses.min(initial=np.inf))
    return np.asarray(moocore.is_nondominated(losses, keep_weakly=True))
