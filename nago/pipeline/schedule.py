"""How `auto` divides its time, and who goes on to the next round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nago.pipeline.conditions import MOST_EPOCHS
from nago.pipeline.rounds import FROZEN_SPEEDUP
from nago.settings.recipe import trunk_epochs
from nago.study.contenders import Contender, Judge

FINAL_SHARE = 0.5
"""Of a lap's time, the least that is kept for the final training, unless that needs less."""
TUNED_FINAL_SHARE = 0.62
"""The same for a pretrained leader. A search gains mostly by its choice of trunk, which its first trials settle."""
SHORT_FINAL_SHARE = 0.3
"""The same from scratch, where the usual share would leave no time for a search."""
PROBING_SHARE, HEATS_SHARE = 0.04, 0.16
MOST_FINALISTS = 3
_HEAT_SHARES = 0.013, 0.04
_WANTED_HEAT_IMAGES, _FEWEST_HEAT_IMAGES = 5_000, 150
_FINALIST_SHARE, _MOST_SHARE = 0.04, 0.1
_LARGE_SHARES = {True: 0.35, False: 0.13}
_NEAR, _WITHIN_REACH = 1.15, 1.5
"""A score within this factor of the best is searched, and goes on beside its family's best. A family's best goes on."""
_TEACHERS_ERROR = 0.75
"""The most that it may be, of its student's. The student has had only a short training, and gains about the rest."""
_FULL_TRIALS, _FEWEST_IN_TURN = 20, 6
_FEWEST_TRIAL_EPOCHS, _USUAL_TRIAL_EPOCHS, _MOST_TRIAL_EPOCHS = 3, 12, 30
_USUAL_IMAGES, _FEWEST_IMAGES, _FEWEST_A_CLASS, _MOST_TRIAL_IMAGES = 4_000, 200, 5, 30_000


@dataclass(frozen=True)
class Shares:
    """Of a lap of so many `seconds`, on so many `workers`, where the baseline takes `image_seconds` for an input."""

    seconds: float
    workers: int
    image_seconds: float

    def _in_parallel(self, each: float, count: int) -> float:
        return min(each * count / math.ceil(count / self.workers), _MOST_SHARE * self.seconds)

    def heat(self, count: int) -> float:
        """The seconds for each of so many."""
        least, most = (share * self.seconds for share in _HEAT_SHARES)
        return self._in_parallel(min(most, max(least, _WANTED_HEAT_IMAGES * self.image_seconds)), count)

    @property
    def allows_heats(self) -> bool:
        return self.heat(1) >= _FEWEST_HEAT_IMAGES * self.image_seconds

    def finalist(self, count: int) -> float:
        return self._in_parallel(max(_FINALIST_SHARE * self.seconds, 1.5 * self.heat(1)), count)

    def finalists(self, count: int) -> float:
        """The seconds for all of them."""
        return math.ceil(count / self.workers) * self.finalist(count)

    def large_network(self, is_needed: bool) -> float:
        """For the one pass of a large network. It may have more if it is more than a teacher of labelled inputs."""
        return _LARGE_SHARES[is_needed] * self.seconds

    def trials(
        self, seconds: float, leader: Contender, available: int, classes: int, epochs: int | None
    ) -> dict[str, Any] | None:
        """The `train_size` and `budgets` of a search of so many seconds. None if that would tell nothing.

        Where time is short, there are fewer trials, and not trials that are too small.
        """
        images = seconds / leader.image_seconds * (FROZEN_SPEEDUP if leader.pretrained else 1)
        fewest = min(available // 2, max(_FEWEST_IMAGES, _FEWEST_A_CLASS * classes))
        in_turn = max(_FEWEST_IN_TURN, min(_FULL_TRIALS / self.workers, images // (fewest * _FEWEST_TRIAL_EPOCHS)))
        each = int(images / in_turn)
        if leader.pretrained:  # Its inputs have their maps already.
            size = leader.train_size
            budget = min(trunk_epochs(size), each // size)
        else:
            budget = min(_USUAL_TRIAL_EPOCHS, max(_FEWEST_TRIAL_EPOCHS, each // min(available, _USUAL_IMAGES)))
            most = max(_MOST_TRIAL_EPOCHS, _MOST_TRIAL_IMAGES // available)
            budget = min(epochs or MOST_EPOCHS, max(budget, min(most, each // available)))
            size = min(available, each // budget)
        if size < fewest or budget < 1:
            return None
        return {"train_size": size, "budgets": sorted({-(-budget // 3), budget})}


def is_near(one: Contender, leader: Contender, judge: Judge, factor: float = _NEAR) -> bool:
    return judge.score(one) <= factor * judge.score(leader) or _is_level(one, leader, judge)


def _is_level(one: Contender, leader: Contender, judge: Judge) -> bool:
    """By rows, even where they come in groups: both are scored on the same ones, so most of a group's luck cancels."""
    noise = [judge.figure(each)._replace(images=each.val_size).noise for each in (one, leader)]
    return judge.error(one) - judge.error(leader) <= (noise[0] + noise[1]).margin()


def winner_among(ranked: Sequence[Contender], judge: Judge) -> Contender:
    """The best, unless a pretrained rival is level with it after half the epochs, and so has more to gain from time.

    Stages on a trunk take most of their gain in cheap frozen epochs, so equal seconds flatter them.
    """
    best = ranked[0]
    rivals = (one for one in ranked if best.pretrained and one.pretrained and 2 * one.images <= best.images)
    return next((one for one in rivals if _is_level(one, best, judge)), best)


def can_teach(teacher: Contender, student: Contender, judge: Judge) -> bool:
    return judge.error(teacher) < _TEACHERS_ERROR * judge.error(student)


def finalists_among(ranked: Sequence[Contender], judge: Judge) -> list[Contender]:
    """Short trainings understate some families, so the best of each comes before the second of any."""
    firsts = list({one.family: one for one in reversed(ranked)}.values())
    reaching = [one for one in ranked if one in firsts and is_near(one, ranked[0], judge, _WITHIN_REACH)]
    return reaching + [one for one in ranked if one not in firsts and is_near(one, ranked[0], judge)]
