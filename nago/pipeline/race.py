"""The race of `auto`: cheap evidence on every family first, and then the time goes where it pays."""

import itertools
import logging
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

from nago.data.dataset import search_sizes
from nago.pipeline import final, schedule
from nago.pipeline.heats import conditions_of, run_heats
from nago.pipeline.lap import SCORING_SHARE, Lap
from nago.pipeline.rounds import Entry, history_of, model_record
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    CHOICE,
    FINALISTS,
    HEATS,
    MIRRORING,
    SCRATCH,
    SEARCHING,
    TEACHER,
    TRAINING,
    Contender,
    over_folds,
)
from nago.study.results import Results
from nago.train.lesson import MOST_TARGETS
from nago.train.run import Run
from nago.train.spec import augments_to_try

_SEARCH_SECONDS = 8
"""The least that a search needs, for its imports and the starts of its trainings."""
_STARTING_SECONDS = 2
_AUGMENTED_EPOCHS = 12
log = logging.getLogger(__name__)


def run_lap(lap: Lap) -> None:
    record = lap.record
    if not lap.best and lap.named(CHOICE) not in record.stored.steps:
        lap.publish(lap.without_race()[0])
    old = _old_winner(lap)
    heats = record.contenders(lap.named(HEATS), lambda: [] if old else run_heats(lap))
    finalists = []
    if heats:
        record.step(lap.named(AUGMENTING), lambda: _try_augments(lap, heats))
        record.step(lap.named(TEACHER), lambda: _teach(lap, heats))
        record.step(lap.named(SEARCHING), lambda: _search(lap, heats))
        finalists = record.contenders(lap.named(FINALISTS), lambda: _finalists(lap, heats))
    ranked = [old] if old else lap.in_time(finalists or heats or lap.without_race())
    winner = ranked[0]
    if finalists and not lap.teaches(winner):
        winner = schedule.winner_among([one for one in ranked if not lap.teaches(one)], lap.judge)
    if heats:
        record.step(lap.named(MIRRORING), lambda: final.mirror_test_of(lap, winner))
    choice = record.step(lap.named(CHOICE), lambda: final.choose(lap, winner, is_old=bool(old)))
    record.step(lap.named(TRAINING), lambda: final.train(lap, choice, winner))


def _old_winner(lap: Lap) -> Contender | None:
    """That of `start_from`, which takes the place of the first lap's race."""
    if not lap.setup.start or lap.record.stored.lap > 1:
        return None
    old = lap.setup.start.contender(lap.record.folder, lap.setup.data.whole, lap.setup.limits)
    if not old.keeps_limits:
        lap.record.note("The old winner would break the limits on these data, so there was a new race.")
    return old if old.keeps_limits else None


def _try_augments(lap: Lap, heats: list[Contender]) -> dict[str, float]:
    """The leader's figure with each augmentation that may suit the data, the best first."""
    leader = lap.in_time(heats)[0]
    if lap.asked.augment or lap.teaches(leader) or not (augments := augments_to_try(lap.info)):
        return {}
    name = lap.named(AUGMENTING)
    seconds = lap.shares.finalist(len(augments)) / 2

    def plan() -> list[dict[str, Any]]:
        entries = (replace(Entry.again(leader, f"{name}/{one}"), name=one, augment=one) for one in augments)
        return [asdict(lap.sized(one, seconds, lap.rows, epochs=_AUGMENTED_EPOCHS)) for one in entries]

    entries = list(map(Entry.of, lap.record.step(f"{name} plan", plan)))
    return {one.name: lap.judge.value(one) for one in lap.judge.ranked(lap.rounds.run(name, entries, lap.rows))}


def _teach(lap: Lap, heats: list[Contender]) -> dict[str, Any] | None:
    """Train one that is over the limits again, on the finalists' rows, if it validated better than the leader."""
    judge, leader = lap.judge, lap.in_time(heats)[0]
    better = [one for one in heats if lap.teaches(one) and schedule.can_teach(one, leader, judge)]
    if not better:
        return None
    name = lap.named(TEACHER)
    teacher = judge.ranked(better)[0]

    def count() -> int:
        each = SCORING_SHARE * teacher.image_seconds
        affordable = lap.shares.large_network(True) / each - lap.info.train_images
        return max(0, int(min(len(lap.setup.unlabelled or ()), affordable, MOST_TARGETS / lap.info.classes)))

    unlabelled = lap.record.step(f"{name} plan", count)
    log.info("Teaching with %s.", teacher.name)
    entry = lap.sized(Entry.again(teacher, name), 0, lap.other_rows)
    found = lap.rounds.run(name, [entry], lap.other_rows, lap.lesson_of(teacher, name, unlabelled), True)
    return {"teacher": found[0].to_dict(), "unlabelled": unlabelled} if found else None


def _search(lap: Lap, heats: list[Contender]) -> dict[str, Any] | None:
    """Of the best family that has a search, if it is near the lead."""
    record, name = lap.record, lap.named(SEARCHING)
    ranked = lap.in_time(heats)
    likely = schedule.finalists_among(ranked, lap.judge)[: schedule.MOST_FINALISTS]
    count = min(schedule.MOST_FINALISTS, 1 + len(likely))
    others = lap.shares.finalists(count) + count * lap.folds * _STARTING_SECONDS

    def seconds(share: float) -> float:
        return record.left - max(lap.final_seconds(one, share) for one in likely) - others

    def settings(family: str, share: float) -> dict[str, Any] | None:
        leader = next((one for one in ranked if one.family == family), ranked[0])
        most, _ = search_sizes(lap.info.train_images, None, lap.rows.val_size, lap.info.val_images)
        sized = min(most, lap.available(lap.rows)), lap.info.classes, lap.asked.epochs
        lengths = lap.shares.trials(seconds(share), leader, *sized)
        if not lengths or seconds(share) < _SEARCH_SECONDS * record.slowness:
            return None
        own = lap.families[family].search(conditions_of(lap), leader)
        return {"val_size": lap.rows.val_size, "augment": lap.augment} | own | lengths if own else None

    def choose() -> tuple[str, float] | None:
        near = (one.family for one in ranked if schedule.is_near(one, ranked[0], lap.judge))
        searched = dict.fromkeys(SCRATCH if family == BASELINE else family for family in near)
        shares = [schedule.FINAL_SHARE, schedule.SHORT_FINAL_SHARE]
        shares = [schedule.TUNED_FINAL_SHARE] if ranked[0].pretrained else shares
        return next((one for one in itertools.product(searched, shares) if settings(*one)), None)

    if not (plan := record.step(f"{name} plan", choose)):
        return None
    family, share = plan
    study = lap.studies.search(name, lambda: settings(family, share), lambda: seconds(share))
    return {"family": family, "trials": len(study.trials)} if study else None


def _plan_finalists(lap: Lap, heats: list[Contender]) -> list[dict[str, Any]]:
    name = lap.named(FINALISTS)
    chosen = schedule.finalists_among(lap.in_time(heats), lap.judge)
    entries = [Entry.again(one, "") for one in chosen]
    if searched := lap.record.stored.result(SEARCHING):
        study = Results(lap.record.folder / lap.named(SEARCHING))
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
        if not study.architecture(trial.id).trunk:  # Networks of equal FLOPs differ severalfold in speed.
            found = replace(found, image_seconds=history_of(Run(study.trial_folder(trial.id)))["image_seconds"])
        entries = [found, *entries]
    entries = entries[: schedule.MOST_FINALISTS]
    if len(entries) < 2:
        return []
    seconds = min(lap.shares.finalist(len(entries)), max(lap.record.left, 1) / (2 * len(entries)))
    placed = (replace(one, run=f"{name}/{at}-{one.family}", augment=lap.augment) for at, one in enumerate(entries))
    sized = [lap.sized(one, seconds / lap.folds, lap.other_rows) for one in placed]
    return [asdict(_in_fold(one, number, lap.folds)) for one in sized for number in range(1, lap.folds + 1)]


def _in_fold(entry: Entry, number: int, folds: int) -> Entry:
    run = entry.run if number == 1 else f"{entry.run}-fold-{number}"
    return replace(entry, run=run, fold=(number, folds)) if folds > 1 else entry


def _finalists(lap: Lap, heats: list[Contender]) -> list[Contender]:
    """They train from the start, for longer, and validate on other rows than those that picked them."""
    name = lap.named(FINALISTS)
    if not (entries := list(map(Entry.of, lap.record.step(f"{name} plan", lambda: _plan_finalists(lap, heats))))):
        return []
    folds = entries[0].fold[1] if entries[0].fold else 1
    count = len(entries) // folds
    log.info("Finalists: %d, for %.0f s each%s.", count, entries[0].seconds or 0, f" in {folds} folds" * (folds > 1))
    is_late = lap.clock_for(1.5 * lap.shares.finalists(count) + len(entries) * _STARTING_SECONDS)
    ended: dict[str, list[Contender]] = defaultdict(list)
    found = []

    def on_end(one: Contender) -> None:
        (own := ended[one.name]).append(one)
        if len(own) == folds:
            found.append(over_folds(sorted(own, key=lambda fold: fold.run), lap.info.kind) if folds > 1 else one)
            lap.offer(found[-1])

    lap.rounds.run(name, entries, lap.other_rows, lap.lesson(), is_late=is_late, on_end=on_end)
    return sorted(found, key=lambda one: one.run)
