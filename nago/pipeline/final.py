"""The end of a race: whether to mirror, how long to train the winner, and that training."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from nago.core import sizes
from nago.core.errors import TrainingError
from nago.pipeline import mirroring
from nago.pipeline.lap import Lap
from nago.pipeline.rounds import Entry, is_probe, model_of
from nago.study.contenders import (
    MIRRORING,
    TIMING,
    TRAINING,
    Contender,
)
from nago.train.run import SEEN, Run

_MIRRORED_IMAGES = 4_000
log = logging.getLogger(__name__)


def mirror_test_of(lap: Lap, winner: Contender) -> dict[str, Any] | None:
    run = Run(lap.record.folder / winner.run)
    may_mirror = not (
        lap.asked.augment or lap.info.is_known or lap.info.is_sound or sizes.is_signal(lap.info.image_size)
    )
    if not may_mirror or lap.teaches(winner) or not (run.folder / SEEN).is_file():
        return None
    most = min(_MIRRORED_IMAGES, max(winner.train_size // 2, winner.val_size))
    data = lap.rounds.data(winner.image_size, lap.rows).whole
    folds = [run.folder.with_name(f"{run.folder.name}-fold-{number}") for number in range(2, winner.folds + 1)]
    return asdict(
        mirroring.mirror_test(
            [run.folder, *(one for one in folds if (one / SEEN).is_file())], data, most, lap.setup.here
        )
    )


def choose(lap: Lap, winner: Contender, is_old: bool) -> dict[str, Any]:
    """The final `entry`. There is none if it would be shorter than the training that the best network has had.

    A winner that `is_old` is that of `start_from`, and always trains on. A probe is quicker fitted anew.
    """
    incumbent = lap.best or winner
    seconds = lap.record.left - lap.closing(winner)
    if incumbent.step == TIMING:
        seconds = max(seconds, 2 * incumbent.seconds)
    model = model_of({"run": winner.run}, lap.record.folder)
    count = lap.info.train_images + lap.unlabelled_in(None, winner)
    entry = Entry.again(winner, lap.named(TRAINING))
    goes_on = incumbent.is_final and winner == incumbent
    if lap.asked.epochs:
        entry = entry.lasting(model, lap.asked.epochs, count)
    else:
        entry = replace(entry.filling(model, max(seconds, 1e-3), count), init_from=winner.run if goes_on else None)
    entry = replace(entry, validates=bool(entry.tune_epochs) and not (winner.is_tuned or goes_on))
    if is_old:
        assert lap.setup.start
        augment = lap.asked.augment or lap.setup.start.augment(lap.setup.data.whole)
        entry = replace(entry, init_from=None if is_probe(model) else winner.run, augment=augment, validates=False)
        is_worth_it = True
    elif goes_on:
        is_worth_it = bool(entry.seconds) and seconds >= count * winner.image_seconds
    else:
        is_worth_it = not entry.seconds or seconds >= incumbent.seconds
    return {"entry": asdict(entry) if is_worth_it else None, "hours": lap.asked.max_hours}


def train(lap: Lap, choice: Mapping[str, Any], winner: Contender) -> bool:
    """Whether the best network is now one that has had a final training."""
    found = []
    if choice["entry"]:
        entry = Entry.of(choice["entry"])
        epochs = entry.epochs + entry.tune_epochs
        test = lap.record.stored.result(MIRRORING)
        entry = replace(entry, augment=mirroring.augment_after(test, entry.augment or lap.augment, lap.info, epochs))
        log.info("The final training: %s. Epochs: %d.", entry.name, epochs)
        found = lap.rounds.run(entry.run, [entry], None, lap.lesson(winner))
    for one in found:
        lap.publish(replace(one, metrics=winner.metrics, val_size=winner.val_size))
    if not lap.best:
        raise TrainingError(" ".join(lap.record.stored.notes[-1:]))
    return bool(found)
