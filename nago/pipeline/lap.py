"""What the steps of one race share: the time, the rows, the best network so far, and any teacher."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nago.core import seeds, values
from nago.data.dataset import search_sizes
from nago.data.unlabelled import Unlabelled
from nago.engines.dispatch import EngineSetup
from nago.inference.export import OverLimit
from nago.pipeline import best, schedule
from nago.pipeline.conditions import MOST_EPOCHS
from nago.pipeline.families import families
from nago.pipeline.record import Record
from nago.pipeline.rounds import MOST_TUNED_EPOCHS, Entry, Rounds, Rows, in_batches, is_probe, model_of
from nago.pipeline.start import Start
from nago.pipeline.studies import Studies
from nago.settings import AutoSettings, Execution
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    EXPORTING,
    FINALISTS,
    OVER_LIMITS,
    TEACHER,
    TIMING,
    Contender,
    Judge,
    in_lap,
)
from nago.study.latency import Timer
from nago.targets.groups import FEWEST_GROUPS
from nago.train.lesson import Lesson
from nago.train.run import FINAL, Run
from nago.train.spec import DataSpec

CLOSING_SECONDS = 4
"""For the last ONNX file and the report."""
SCORING_SHARE = 1 / 3
"""The time to score an input, over that to train on it."""
LESSON = "lesson.npz"
_TEST_PASSES, _QUANTISING_INPUTS = 2.5, 2_000
"""PyTorch scores the test split, and decides on it again beside the file, which is quicker."""
_FEWEST_UNFOLDED, _FOLDS = 150, 4
_FEWEST_VALIDATED, _FEWEST_TRAINED = 500, 128
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What the user gave, checked. `data` have their own size and their test split. `here` is for this process."""

    asked: AutoSettings
    data: DataSpec
    limits: Mapping[str, float]
    timer: Timer | None
    unlabelled: Unlabelled | None
    engine: EngineSetup
    here: Execution
    shipping: best.Shipping
    start: Start | None
    chosen: Mapping[str, Any]


class Lap:
    """One race and its final training, in the time that is left as it begins. `timed` are the timing's contenders."""

    def __init__(self, setup: Setup, record: Record, rounds: Rounds, studies: Studies, timed: list[Contender]) -> None:
        self.setup = setup
        self.asked = setup.asked
        self.record = record
        self.rounds = rounds
        self.studies = studies
        self.timed = timed
        self.info = setup.data.whole.info
        self.judge: Judge = record.stored.judge(self.info.kind)
        self.families = families()
        self._counts: dict[Rows, int] = {}
        self.baseline = next(one for one in timed if one.family == BASELINE)
        seconds = record.step(self.named("seconds"), lambda: max(1, record.left))
        self.shares = schedule.Shares(seconds, setup.engine.parallel or 1, self.baseline.image_seconds)

    def named(self, step: str) -> str:
        return in_lap(step, self.record.stored.lap)

    @property
    def best(self) -> Contender | None:
        return Contender.of(stored) if (stored := self.record.stored.best) else None

    def publish(self, contender: Contender) -> None:
        run = Run(self.record.folder / contender.run)
        earlier = self.best
        if not run.is_finished or (earlier and earlier.run == contender.run):
            return
        stored = self.record.stored
        if contender.run != FINAL:
            if best.can_export():
                size = run.image_size()
                data = self.rounds.data(size, None) if contender.is_final else self.rounds.untested(size)
                try:
                    stored.steps[EXPORTING] = self.setup.shipping.write(self.record.folder, run, data)
                except OverLimit as error:
                    stored.steps.setdefault(OVER_LIMITS, []).append(contender.name)
                    self.record.note(f"{contender.name} was left out. {error}")
                    return
            best.publish(self.record.folder, run, self.setup.data, bool(earlier and earlier.run == FINAL))
        stored.best = contender.to_dict()
        self.record.save()

    def offer(self, contender: Contender) -> None:
        """Make it the best if it validates better. One that has had its final training stays."""
        judge = self.judge
        log.debug("%s: %s %s.", contender.name, judge.metric, values.text(judge.value(contender)))
        earlier = self.best
        if not contender.keeps_limits or (earlier and earlier.is_final):
            return
        if not earlier or earlier.step == TIMING or judge.score(contender) < judge.score(earlier):
            self.publish(contender)

    def closing(self, contender: Contender) -> float:
        scored = _TEST_PASSES * len(self.setup.data.whole.test or ()) + _QUANTISING_INPUTS * self.asked.int8
        fixed = CLOSING_SECONDS * (1 + self.asked.int8) * self.record.slowness
        return min(fixed, self.record.allowed / 5) + scored * SCORING_SHARE * contender.image_seconds

    def final_seconds(self, contender: Contender, share: float = schedule.FINAL_SHARE) -> float:
        """Those to keep for its final training."""
        epochs = self.asked.epochs or (MOST_TUNED_EPOCHS if contender.pretrained else MOST_EPOCHS)
        count = in_batches(self.info.train_images, bool(contender.pretrained))
        needed = 0 if self.teaches(contender) else epochs * count * contender.image_seconds
        most = needed if self.asked.epochs else share * self.shares.seconds
        return min(needed, most) + self.closing(contender)

    def in_time(self, contenders: list[Contender]) -> list[Contender]:
        """Those within the limits, the best first. With the epochs set, those that have the time, or the quickest."""
        ranked = [one for one in self.judge.ranked(contenders) if one.keeps_limits]
        ranked = [one for one in ranked if one.name not in self.record.stored.steps.get(OVER_LIMITS, ())] or ranked
        if not self.asked.epochs:
            return ranked
        allowed = self.record.left + self.record.allowed / 20
        return [one for one in ranked if self.final_seconds(one) <= allowed] or [min(ranked, key=self.final_seconds)]

    def has_time(self, seconds: float) -> bool:
        return self.record.left >= seconds * self.record.slowness

    def clock_for(self, seconds: float) -> Callable[[], bool]:
        end = self.record.seconds + seconds
        return lambda: self.record.seconds > end

    def teaches(self, contender: Contender) -> bool:
        return contender.family in self.families and self.families[contender.family].teaches

    @cached_property
    def rows(self) -> Rows:
        """Those of the heats and the search. Of a validation split of the user's, half is left for the finalists."""
        info = self.info
        usual = search_sizes(info.train_images, None, None, info.val_images)[1]
        count = min(usual, max(_FEWEST_VALIDATED, int(self.shares.heat(1) / self.baseline.image_seconds / 4)))
        return Rows(min(count, max(1, info.val_images // 2)) if info.val_images else count, self.setup.data.seed)

    @cached_property
    def other_rows(self) -> Rows:
        first = self.rows
        can_avoid = self.info.val_images != 1 and not self.setup.data.version
        return Rows(
            first.val_size, seeds.derive(first.seed, FINALISTS) % values.MAX_SEED, first.seed if can_avoid else None
        )

    @cached_property
    def folds(self) -> int:
        """Those that the finalists validate by, among the inputs that did not pick them. 1 is a single split."""
        data = self.rounds.data(None, self.rows).chosen
        assert data.validation
        is_enough = len(data.validation) >= _FEWEST_UNFOLDED and not 0 < len(data.validation.group_list) < FEWEST_GROUPS
        if is_enough or self.info.val_images or self.setup.data.version or self.lesson():
            return 1
        return min(_FOLDS, len(np.unique(data.train.units)))

    def available(self, rows: Rows) -> int:
        if rows not in self._counts:
            self._counts[rows] = len(self.rounds.data(None, rows).chosen.train)
        return self._counts[rows]

    def sized(self, entry: Entry, seconds: float, rows: Rows, tunes: bool = True, epochs: int = 1) -> Entry:
        """For so many seconds, on as many inputs as leave it at least that many `epochs`."""
        model = model_of(entry.model, self.record.folder)
        count = self.available(rows)
        is_frozen = model.trunk and not tunes  # Its maps take a quarter of the time of an epoch of tuning.
        affordable = int(seconds / entry.image_seconds * (2 if is_frozen else 1) / epochs)
        if (size := max(affordable, _FEWEST_TRAINED, 2 * self.info.classes)) < count and not is_probe(model):
            entry, count = replace(entry, train_size=size), size
        return entry.filling(model, seconds, count + self.unlabelled_in(rows), tunes)

    def without_race(self) -> list[Contender]:
        """So short a timing cannot rank them, so it is the baseline if that keeps the limits."""
        best_so_far = self.best
        if best_so_far and best_so_far.step != TIMING:
            return [best_so_far]
        return [one for one in self.timed if one.keeps_limits][:1]

    @property
    def augment(self) -> str | None:
        return self.asked.augment or next(iter(self.record.stored.result(AUGMENTING) or ()), None)

    def lesson_of(self, teacher: Contender, run: str, unlabelled: int) -> Lesson:
        inputs = self.setup.unlabelled.first(unlabelled) if self.setup.unlabelled and unlabelled else None
        return Lesson(teacher.pretrained or teacher.name, self.record.folder / run / LESSON, inputs)

    def lesson(self, student: Contender | None = None) -> Lesson | None:
        """The teacher's, unless the `student` has caught up."""
        if not (taught := self.record.stored.result(TEACHER)):
            return None
        teacher = Contender.of(taught["teacher"])
        if student and self.judge.error(student) <= self.judge.error(teacher):
            return None
        return self.lesson_of(teacher, teacher.run, taught["unlabelled"])

    def unlabelled_in(self, rows: Rows | None, student: Contender | None = None) -> int:
        lesson = None if rows == self.rows else self.lesson(student)
        return len(lesson.unlabelled or ()) if lesson else 0
