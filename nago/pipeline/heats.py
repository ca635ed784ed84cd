"""The first round of `auto`: probes, and then a short training of every family's candidates."""

import itertools
import logging
from dataclasses import asdict, replace
from typing import Any

from nago.architecture.limits import LATENCY, breach, with_file_costs
from nago.architecture.network import counted_costs
from nago.core import sizes
from nago.core.errors import ConfigError
from nago.models.modules import measure_costs
from nago.pipeline import probing, schedule
from nago.pipeline.conditions import SMALL_SIDE, Conditions
from nago.pipeline.families import Candidate
from nago.pipeline.lap import Lap
from nago.pipeline.rounds import Entry, is_probe, model_of, model_record
from nago.study.contenders import (
    HEATS,
    PROBING,
    Contender,
)
from nago.train.device import pick_device, prepared
from nago.train.lesson import MOST_TARGETS

_RACE_SECONDS, _PRETRAINED_SECONDS = 12, 35
"""The least that each needs, for imports and the starts of its trainings."""
_OPTIMISM = 1.25
"""A guess at a speed is taken to be so much too low. The clock cuts a training short, and cannot lengthen it."""
log = logging.getLogger(__name__)


def conditions_of(lap: Lap) -> Conditions:
    setup = lap.setup
    seconds = schedule.FINAL_SHARE * lap.shares.seconds
    size = setup.data.settings.image_size
    found = Conditions(
        lap.info, setup.limits, size, setup.data.seed, seconds, lap.asked.epochs, lap.baseline, setup.timer
    )
    probed = probing.Probed.of(lap.record.step(lap.named(PROBING), lambda: _probe(lap, found).to_dict()))
    return replace(found, trunks=probed.trunks, large=probed.large)


def _probe(lap: Lap, conditions: Conditions) -> probing.Probed:
    setup, record = lap.setup, lap.record
    record.stored.notes.clear()  # Those of an earlier lap.
    data = lap.rounds.data(None, lap.rows).chosen
    if not lap.asked.pretrained or not probing.suits_pretrained(data):
        return probing.Probed()
    if reason := probing.why_not(data) or (not lap.has_time(_PRETRAINED_SECONDS) and "the time is too short"):
        record.note(f"No pretrained network took part, since {reason}.")
        return probing.Probed()
    log.info("Probing pretrained networks.")
    with prepared(device := pick_device(setup.here.device), fused=True):
        prober = probing.Prober(conditions, data, device)
        seconds = schedule.PROBING_SHARE * lap.shares.seconds
        prober.small_networks(seconds, lap.clock_for(seconds))
        record.tick()
        is_wanted = setup.unlabelled is not None
        if lap.info.train_images * lap.info.classes <= MOST_TARGETS:
            prober.large_network(
                lambda keeps_limits: lap.shares.large_network(keeps_limits or is_wanted),
                lap.info.train_images,
                len(setup.unlabelled or ()),
            )
    if note := prober.found.note():
        log.warning("%s", note)
        record.note(note)
    return prober.found


def _entry(
    lap: Lap, conditions: Conditions, candidate: Candidate, family: str, run: str, seconds: float
) -> Entry | None:
    """None if it breaks the limits."""
    timer = lap.setup.timer
    stored = model_record(candidate.model)
    model = model_of(stored, lap.record.folder)
    size = candidate.image_size or model.image_size or conditions.size_at(SMALL_SIDE)
    shape = sizes.input_shape(lap.info.channels, size)
    try:
        module: Any = model.untrained(shape, lap.info.classes)
    except ConfigError as error:
        lap.record.note(f"{candidate.name} was left out. {error}")
        return None
    module.input_shape = shape
    arch = model.architecture
    costs = counted_costs(arch) if arch else with_file_costs(asdict(measure_costs(module)), lap.info.classes)
    if timer:
        costs[LATENCY] = timer.of_architecture(arch) if arch else timer.of_model(module)
    if (is_over := bool(breach(costs, lap.setup.limits))) and not candidate.is_reference:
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
    return lap.sized(entry, seconds, lap.rows, tunes=False)


def _plan(lap: Lap) -> list[dict[str, Any]]:
    """The first of each family come first. A teacher comes last, since it takes long."""
    conditions = conditions_of(lap)
    offered = [[(one, name) for one in family.candidates(conditions)] for name, family in lap.families.items()]
    in_turn = [one for place in itertools.zip_longest(*offered) for one in place if one]
    in_turn.sort(key=lambda one: lap.families[one[1]].teaches)
    seconds = lap.shares.heat(len(in_turn))
    name = lap.named(HEATS)
    planned = (
        _entry(lap, conditions, one, family, f"{name}/{at}-{family}", seconds)
        for at, (one, family) in enumerate(in_turn)
    )
    entries = list(filter(None, planned))
    if not any(one.keeps_limits for one in entries):
        sample = next(one for one in lap.timed if one.keeps_limits)
        entries.insert(0, lap.sized(Entry.again(sample, f"{name}/sample"), seconds, lap.rows))
    return list(map(asdict, entries))


def run_heats(lap: Lap) -> list[Contender]:
    """There are none without the time for them, or for a final training as long as the last."""
    name = lap.named(HEATS)
    if f"{name} plan" not in lap.record.stored.steps:
        is_outdone = lap.best and lap.best.seconds > schedule.FINAL_SHARE * lap.shares.seconds
        if not lap.shares.allows_heats or not lap.has_time(_RACE_SECONDS) or is_outdone:
            return []
    entries = list(map(Entry.of, lap.record.step(f"{name} plan", lambda: _plan(lap))))
    log.info("Heats: %d candidates, for %.0f s each.", len(entries), entries[0].seconds or 0)
    is_late = lap.clock_for(schedule.HEATS_SHARE * lap.shares.seconds)
    found = lap.rounds.run(name, entries, lap.rows, is_late=is_late, on_end=lap.offer)
    return found if any(one.keeps_limits for one in found) else []
