"""The race of `auto`: cheap evidence on every family first, and then the time goes where it pays."""

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from nago.architecture.network import architecture_costs
from nago.core import seeds, sizes, values
from nago.core.errors import ConfigError, TrainingError
from nago.data.dataset import search_sizes
from nago.data.unlabelled import Unlabelled
from nago.engines.dispatch import EngineSetup
from nago.models.modules import measure_costs
from nago.pipeline import best, mirroring, probing, schedule
from nago.pipeline.conditions import MOST_EPOCHS, SMALL_SIDE, Conditions
from nago.pipeline.families import Candidate, families
from nago.pipeline.record import Record
from nago.pipeline.rounds import MOST_TUNED_EPOCHS, Entry, Rounds, Rows, in_batches, is_probe, model_of, model_record
from nago.pipeline.studies import Studies
from nago.search_spaces.spaces import breach
from nago.settings import AutoSettings, Execution
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    CHOICE,
    FINAL,
    FINALISTS,
    HEATS,
    MIRRORING,
    PROBING,
    SCRATCH,
    SEARCHING,
    TEACHER,
    TIMING,
    TRAINING,
    Contender,
    Judge,
    in_lap,
)
from nago.study.latency import LATENCY, Timer
from nago.study.results import Results
from nago.train.device import pick_device, prepared
from nago.train.lesson import MOST_TARGETS, Lesson
from nago.train.run import SEEN, Run
from nago.train.spec import DataSpec, augments_to_try

CLOSING_SECONDS = 4
"""For the last ONNX file and the report."""
_RACE_SECONDS, _PRETRAINED_SECONDS, _SEARCH_SECONDS = 12, 35, 8
"""The least that each needs, for imports and the starts of its trainings."""
_STARTING_SECONDS = 2
_OPTIMISM = 1.25
"""A guess at a speed is taken to be so much too low. The clock cuts a training short, and cannot lengthen it."""
_SCORING_SHARE = 1 / 3
"""The time to score an input, over that to train on it."""
_FEWEST_VALIDATED, _FEWEST_TRAINED, _AUGMENTED_EPOCHS = 500, 128, 12
_MIRRORED_IMAGES = 4_000
LESSON = "lesson.npz"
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


class Lap:
    """One race and its final training, in the time that is left as it begins. `timed` are the timing's contenders."""

    def __init__(self, setup: Setup, record: Record, rounds: Rounds, studies: Studies, timed: list[Contender]) -> None:
        self._setup = setup
        self._asked = setup.asked
        self._record = record
        self._rounds = rounds
        self._studies = studies
        self._timed = timed
        self._info = setup.data.whole.info
        self._judge: Judge = record.stored.judge(self._info.kind)
        self._families = families()
        self._counts: dict[Rows, int] = {}
        self._baseline = next(one for one in timed if one.family == BASELINE)
        seconds = record.step(self._named("seconds"), lambda: max(1, record.left))
        self._shares = schedule.Shares(seconds, setup.engine.parallel or 1, self._baseline.image_seconds)

    def _named(self, step: str) -> str:
        return in_lap(step, self._record.stored.lap)

    def run(self) -> None:
        record = self._record
        if not self._best and self._named(CHOICE) not in record.stored.steps:
            self._publish(self._without_race()[0])
        heats = record.contenders(self._named(HEATS), self._heats)
        finalists = []
        if heats:
            record.step(self._named(AUGMENTING), lambda: self._try_augments(heats))
            record.step(self._named(TEACHER), lambda: self._teach(heats))
            record.step(self._named(SEARCHING), lambda: self._search(heats))
            finalists = record.contenders(self._named(FINALISTS), lambda: self._finalists(heats))
        winner = self._in_time(finalists or heats or self._without_race())[0]
        if heats:
            record.step(self._named(MIRRORING), lambda: self._test_mirroring(winner))
        choice = record.step(self._named(CHOICE), lambda: self._choose(winner))
        record.step(self._named(TRAINING), lambda: self._train(choice, winner))

    # The best network so far

    @property
    def _best(self) -> Contender | None:
        return Contender.of(stored) if (stored := self._record.stored.best) else None

    def _publish(self, contender: Contender) -> None:
        run = Run(self._record.folder / contender.run)
        earlier = self._best
        if run.is_finished and (not earlier or earlier.run != contender.run):
            if contender.run != FINAL:
                best.publish(self._record.folder, run, self._setup.data, bool(earlier and earlier.run == FINAL))
            self._record.stored.best = contender.to_dict()
            self._record.save()

    def _offer(self, contender: Contender) -> None:
        """Make it the best if it validates better. One that has had its final training stays."""
        judge = self._judge
        log.info("%s: %s %s.", contender.name, judge.metric, values.text(judge.value(contender)))
        earlier = self._best
        is_better = not earlier or earlier.step == TIMING or judge.score(contender) < judge.score(earlier)
        if contender.keeps_limits and is_better and not (earlier and earlier.is_final):
            self._publish(contender)

    # The time

    def _closing(self, contender: Contender) -> float:
        scoring = len(self._setup.data.whole.test or ()) * _SCORING_SHARE * contender.image_seconds
        return min(CLOSING_SECONDS * self._record.slowness, self._record.allowed / 5) + scoring

    def _final_seconds(self, contender: Contender, share: float = schedule.FINAL_SHARE) -> float:
        """Those to keep for its final training."""
        epochs = self._asked.epochs or (MOST_TUNED_EPOCHS if contender.pretrained else MOST_EPOCHS)
        count = in_batches(self._info.train_images, bool(contender.pretrained))
        needed = 0 if self._teaches(contender) else epochs * count * contender.image_seconds
        most = needed if self._asked.epochs else share * self._shares.seconds
        return min(needed, most) + self._closing(contender)

    def _in_time(self, contenders: list[Contender]) -> list[Contender]:
        """Those within the limits, the best first. With the epochs set, those that have the time, or the quickest."""
        ranked = [one for one in self._judge.ranked(contenders) if one.keeps_limits]
        if not self._asked.epochs:
            return ranked
        allowed = self._record.left + self._record.allowed / 20
        return [one for one in ranked if self._final_seconds(one) <= allowed] or [min(ranked, key=self._final_seconds)]

    def _has(self, seconds: float) -> bool:
        return self._record.left >= seconds * self._record.slowness

    def _until(self, seconds: float) -> Callable[[], bool]:
        end = self._record.seconds + seconds
        return lambda: self._record.seconds > end

    def _teaches(self, contender: Contender) -> bool:
        return contender.family in self._families and self._families[contender.family].teaches

    # The rows

    @cached_property
    def _rows(self) -> Rows:
        """Those of the heats and the search. Of a validation split of the user's, half is left for the finalists."""
        info = self._info
        usual = search_sizes(info.train_images, None, None, info.val_images)[1]
        count = min(usual, max(_FEWEST_VALIDATED, int(self._shares.heat(1) / self._baseline.image_seconds / 4)))
        return Rows(min(count, max(1, info.val_images // 2)) if info.val_images else count, self._setup.data.seed)

    @cached_property
    def _other_rows(self) -> Rows:
        first = self._rows
        can_avoid = self._info.val_images != 1 and not self._setup.data.version
        return Rows(
            first.val_size, seeds.derive(first.seed, FINALISTS) % values.MAX_SEED, first.seed if can_avoid else None
        )

    def _available(self, rows: Rows) -> int:
        if rows not in self._counts:
            self._counts[rows] = len(self._rounds.data(None, rows).chosen.train)
        return self._counts[rows]

    # The heats

    @cached_property
    def _conditions(self) -> Conditions:
        setup = self._setup
        seconds = schedule.FINAL_SHARE * self._shares.seconds
        size = setup.data.settings.image_size
        found = Conditions(
            self._info, setup.limits, size, setup.data.seed, seconds, self._asked.epochs, self._baseline, setup.timer
        )
        probed = probing.Probed.of(self._record.step(self._named(PROBING), lambda: self._probe(found).to_dict()))
        return replace(found, trunks=probed.trunks, large=probed.large)

    def _probe(self, conditions: Conditions) -> probing.Probed:
        setup, record = self._setup, self._record
        record.stored.notes.clear()  # Those of an earlier lap.
        data = self._rounds.data(None, self._rows).chosen
        if not self._asked.pretrained or not probing.suits_pretrained(data):
            return probing.Probed()
        if reason := probing.why_not(data) or (not self._has(_PRETRAINED_SECONDS) and "the time is too short"):
            record.note(f"No pretrained network took part, since {reason}.")
            return probing.Probed()
        log.info("Probing pretrained networks.")
        with prepared(device := pick_device(setup.here.device), fused=True):
            prober = probing.Prober(conditions, data, device)
            seconds = schedule.PROBING_SHARE * self._shares.seconds
            prober.small_networks(seconds, self._until(seconds))
            record.tick()
            is_wanted = setup.unlabelled is not None
            if self._info.train_images * self._info.classes <= MOST_TARGETS:
                prober.large_network(
                    lambda keeps_limits: self._shares.large_network(keeps_limits or is_wanted),
                    self._info.train_images,
                    len(setup.unlabelled or ()),
                )
        if note := prober.found.note():
            log.warning("%s", note)
            record.note(note)
        return prober.found

    def _entry(self, candidate: Candidate, family: str, run: str, seconds: float) -> Entry | None:
        """None if it breaks the limits."""
        conditions, timer = self._conditions, self._setup.timer
        stored = model_record(candidate.model)
        model = model_of(stored, self._record.folder)
        size = candidate.image_size or model.image_size or conditions.size_at(SMALL_SIDE)
        shape = sizes.input_shape(self._info.channels, size)
        try:
            module: Any = model.untrained(shape, self._info.classes)
        except ConfigError as error:
            self._record.note(f"{candidate.name} was left out. {error}")
            return None
        module.input_shape = shape
        costs = asdict(architecture_costs(model.architecture) if model.architecture else measure_costs(module))
        if timer:
            costs[LATENCY] = timer.of_architecture(model.architecture) if model.architecture else timer.of_model(module)
        if (is_over := bool(breach(costs, self._setup.limits))) and not candidate.is_reference:
            return None
        speed = conditions.tuning_seconds if model.pretrained and not is_probe(model) else conditions.training_seconds
        entry = Entry(
            name=candidate.name,
            family=family,
            run=run,
            model=stored,
            image_size=size,
            image_seconds=speed(costs["flops"]) / (1 if is_probe(model) else _OPTIMISM),
            keeps_limits=not is_over,
            latency=costs.get(LATENCY),
        )
        return self._sized(entry, seconds, self._rows, tunes=False)

    def _sized(self, entry: Entry, seconds: float, rows: Rows, tunes: bool = True, epochs: int = 1) -> Entry:
        """For so many seconds, on as many inputs as leave it at least that many `epochs`."""
        model = model_of(entry.model, self._record.folder)
        count = self._available(rows)
        is_frozen = model.trunk and not tunes  # Its maps take a quarter of the time of an epoch of tuning.
        affordable = int(seconds / entry.image_seconds * (2 if is_frozen else 1) / epochs)
        if (size := max(affordable, _FEWEST_TRAINED, 2 * self._info.classes)) < count and not is_probe(model):
            entry, count = replace(entry, train_size=size), size
        return entry.filling(model, seconds, count + self._unlabelled_in(rows), tunes)

    def _plan_heats(self) -> list[dict[str, Any]]:
        """The first of each family come first. A teacher comes last, since it takes long."""
        offered = [
            [(one, name) for one in family.candidates(self._conditions)] for name, family in self._families.items()
        ]
        in_turn = [one for place in itertools.zip_longest(*offered) for one in place if one]
        in_turn.sort(key=lambda one: self._families[one[1]].teaches)
        seconds = self._shares.heat(len(in_turn))
        name = self._named(HEATS)
        planned = (
            self._entry(one, family, f"{name}/{at}-{family}", seconds) for at, (one, family) in enumerate(in_turn)
        )
        entries = list(filter(None, planned))
        if not any(one.keeps_limits for one in entries):
            sample = next(one for one in self._timed if one.keeps_limits)
            entries.insert(0, self._sized(Entry.again(sample, f"{name}/sample"), seconds, self._rows))
        return list(map(asdict, entries))

    def _heats(self) -> list[Contender]:
        """There are none without the time for them, or for a final training as long as the last."""
        name = self._named(HEATS)
        if f"{name} plan" not in self._record.stored.steps:
            is_outdone = self._best and self._best.seconds > schedule.FINAL_SHARE * self._shares.seconds
            if not self._shares.allows_heats or not self._has(_RACE_SECONDS) or is_outdone:
                return []
        entries = list(map(Entry.of, self._record.step(f"{name} plan", self._plan_heats)))
        log.info("Heats: %d candidates, for %.0f s each.", len(entries), entries[0].seconds or 0)
        is_late = self._until(schedule.HEATS_SHARE * self._shares.seconds)
        found = self._rounds.run(name, entries, self._rows, is_late=is_late, on_end=self._offer)
        return found if any(one.keeps_limits for one in found) else []

    def _without_race(self) -> list[Contender]:
        """So short a timing cannot rank them, so it is the baseline if that keeps the limits."""
        best_so_far = self._best
        if best_so_far and best_so_far.step != TIMING:
            return [best_so_far]
        return [one for one in self._timed if one.keeps_limits][:1]

    # The augmentation

    def _try_augments(self, heats: list[Contender]) -> dict[str, float]:
        """The leader's figure with each augmentation that may suit the data, the best first."""
        leader = self._in_time(heats)[0]
        if self._asked.augment or self._teaches(leader) or not (augments := augments_to_try(self._info)):
            return {}
        name = self._named(AUGMENTING)
        seconds = self._shares.finalist(len(augments)) / 2

        def plan() -> list[dict[str, Any]]:
            entries = (replace(Entry.again(leader, f"{name}/{one}"), name=one, augment=one) for one in augments)
            return [asdict(self._sized(one, seconds, self._rows, epochs=_AUGMENTED_EPOCHS)) for one in entries]

        entries = list(map(Entry.of, self._record.step(f"{name} plan", plan)))
        return {
            one.name: self._judge.value(one) for one in self._judge.ranked(self._rounds.run(name, entries, self._rows))
        }

    @property
    def _augment(self) -> str | None:
        return self._asked.augment or next(iter(self._record.stored.result(AUGMENTING) or ()), None)

    def _test_mirroring(self, winner: Contender) -> dict[str, Any] | None:
        run = Run(self._record.folder / winner.run)
        may_mirror = not (self._asked.augment or self._info.is_known or sizes.is_signal(self._info.image_size))
        if not may_mirror or self._teaches(winner) or not (run.folder / SEEN).is_file():
            return None
        most = min(_MIRRORED_IMAGES, max(winner.train_size // 2, winner.val_size))
        data = self._rounds.data(winner.image_size, self._rows).whole
        return asdict(mirroring.mirror_test(run.folder, data, most, self._setup.here))

    # The teacher

    def _teach(self, heats: list[Contender]) -> dict[str, Any] | None:
        """Train one that is over the limits again, on the finalists' rows, if it validated better than the leader."""
        judge, leader = self._judge, self._in_time(heats)[0]
        better = [one for one in heats if self._teaches(one) and schedule.can_teach(one, leader, judge)]
        if not better:
            return None
        name = self._named(TEACHER)
        teacher = judge.ranked(better)[0]

        def count() -> int:
            each = _SCORING_SHARE * teacher.image_seconds
            affordable = self._shares.large_network(True) / each - self._info.train_images
            return max(0, int(min(len(self._setup.unlabelled or ()), affordable, MOST_TARGETS / self._info.classes)))

        unlabelled = self._record.step(f"{name} plan", count)
        log.info("Teaching with %s.", teacher.name)
        entry = self._sized(Entry.again(teacher, name), 0, self._other_rows)
        found = self._rounds.run(name, [entry], self._other_rows, self._lesson_of(teacher, name, unlabelled), True)
        return {"teacher": found[0].to_dict(), "unlabelled": unlabelled} if found else None

    def _lesson_of(self, teacher: Contender, run: str, unlabelled: int) -> Lesson:
        inputs = self._setup.unlabelled.first(unlabelled) if self._setup.unlabelled and unlabelled else None
        return Lesson(teacher.pretrained or teacher.name, self._record.folder / run / LESSON, inputs)

    def _lesson(self, student: Contender | None = None) -> Lesson | None:
        """The teacher's, unless the `student` has caught up."""
        if not (taught := self._record.stored.result(TEACHER)):
            return None
        teacher = Contender.of(taught["teacher"])
        if student and not schedule.can_teach(teacher, student, self._judge):
            return None
        return self._lesson_of(teacher, teacher.run, taught["unlabelled"])

    def _unlabelled_in(self, rows: Rows | None, student: Contender | None = None) -> int:
        lesson = None if rows == self._rows else self._lesson(student)
        return len(lesson.unlabelled or ()) if lesson else 0

    # The search

    def _search(self, heats: list[Contender]) -> dict[str, Any] | None:
        """Of the best family that has a search, if it is near the lead."""
        record, name = self._record, self._named(SEARCHING)
        ranked = self._in_time(heats)
        likely = schedule.finalists_among(ranked, self._judge)[: schedule.MOST_FINALISTS]
        count = min(schedule.MOST_FINALISTS, 1 + len(likely))
        others = self._shares.finalists(count) + count * _STARTING_SECONDS

        def seconds(share: float) -> float:
            return record.left - max(self._final_seconds(one, share) for one in likely) - others

        def settings(family: str, share: float) -> dict[str, Any] | None:
            leader = next((one for one in ranked if one.family == family), ranked[0])
            sized = self._available(self._rows), self._info.classes, self._asked.epochs
            lengths = self._shares.trials(seconds(share), leader, *sized)
            if not lengths or seconds(share) < _SEARCH_SECONDS * record.slowness:
                return None
            own = self._families[family].search(self._conditions, leader)
            return {"val_size": self._rows.val_size, "augment": self._augment} | own | lengths if own else None

        def choose() -> tuple[str, float] | None:
            near = (one.family for one in ranked if schedule.is_near(one, ranked[0], self._judge))
            searched = dict.fromkeys(SCRATCH if family == BASELINE else family for family in near)
            shares = [schedule.FINAL_SHARE, *([] if ranked[0].pretrained else [schedule.SHORT_FINAL_SHARE])]
            return next((one for one in itertools.product(searched, shares) if settings(*one)), None)

        if not (plan := record.step(f"{name} plan", choose)):
            return None
        family, share = plan
        study = self._studies.search(name, lambda: settings(family, share), lambda: seconds(share))
        return {"family": family, "trials": len(study.trials)} if study else None

    # The finalists

    def _plan_finalists(self, heats: list[Contender]) -> list[dict[str, Any]]:
        name = self._named(FINALISTS)
        chosen = schedule.finalists_among(self._in_time(heats), self._judge)
        entries = [Entry.again(one, "") for one in chosen]
        if searched := self._record.stored.result(SEARCHING):
            study = Results(self._record.folder / self._named(SEARCHING))
            trial = study.ranking()[0]
            own = next((one for one in entries if one.family == searched["family"]), entries[0])
            found = replace(
                own,
                name=f"the search's best (trial {trial.id})",
                family=searched["family"],
                is_searched=True,
                model=model_record(study.architecture(trial.id)),
                image_size=study.architecture(trial.id).image_size,
            )
            entries = [found, *sorted(entries, key=lambda one: one.family == found.family)]
        entries = entries[: schedule.MOST_FINALISTS]
        if len(entries) < 2:
            return []
        seconds = min(self._shares.finalist(len(entries)), max(self._record.left, 1) / (2 * len(entries)))
        placed = (
            replace(one, run=f"{name}/{at}-{one.family}", augment=self._augment) for at, one in enumerate(entries)
        )
        return [asdict(self._sized(one, seconds, self._other_rows)) for one in placed]

    def _finalists(self, heats: list[Contender]) -> list[Contender]:
        """They train from the start, for longer, and validate on other rows than those that picked them."""
        name = self._named(FINALISTS)
        if not (entries := list(map(Entry.of, self._record.step(f"{name} plan", lambda: self._plan_finalists(heats))))):
            return []
        log.info("Finalists: %d, for %.0f s each.", len(entries), entries[0].seconds or 0)
        is_late = self._until(1.5 * self._shares.finalists(len(entries)) + len(entries) * _STARTING_SECONDS)
        return self._rounds.run(name, entries, self._other_rows, self._lesson(), is_late=is_late, on_end=self._offer)

    # The final training

    def _choose(self, winner: Contender) -> dict[str, Any]:
        """The final `entry`. There is none if it would be shorter than the training that the best network has had."""
        incumbent = self._best or winner
        seconds = self._record.left - self._closing(winner)
        if incumbent.step == TIMING:
            seconds = max(seconds, 2 * incumbent.seconds)
        model = model_of({"run": winner.run}, self._record.folder)
        count = self._info.train_images + self._unlabelled_in(None, winner)
        entry = Entry.again(winner, self._named(TRAINING))
        goes_on = incumbent.is_final and winner == incumbent
        if self._asked.epochs:
            entry = entry.lasting(model, self._asked.epochs, count)
        else:
            entry = replace(entry.filling(model, max(seconds, 1e-3), count), init_from=winner.run if goes_on else None)
        entry = replace(entry, validates=bool(entry.tune_epochs) and not (winner.is_tuned or goes_on))
        if goes_on:
            is_worth_it = bool(entry.seconds) and seconds >= count * winner.image_seconds
        else:
            is_worth_it = not entry.seconds or seconds >= incumbent.seconds
        return {"entry": asdict(entry) if is_worth_it else None, "hours": self._asked.max_hours}

    def _train(self, choice: Mapping[str, Any], winner: Contender) -> bool:
        """Whether the best network is now one that has had a final training."""
        found = []
        if choice["entry"]:
            entry = Entry.of(choice["entry"])
            epochs = entry.epochs + entry.tune_epochs
            test = self._record.stored.result(MIRRORING)
            entry = replace(entry, augment=mirroring.augment_after(test, self._augment, self._info, epochs))
            log.info("The final training: %s, for %d epochs.", entry.name, epochs)
            found = self._rounds.run(entry.run, [entry], None, self._lesson(winner))
        for one in found:
            self._publish(replace(one, metrics=winner.metrics, val_size=winner.val_size))
        if not self._best:
            raise TrainingError(" ".join(self._record.stored.notes[-1:]))
        return bool(found)
