"""The two files of HpBandSter's json_result_logger, written and read without it."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago.core import files, values
from nago.core.errors import ConfigError, printable, show
from nago.core.trial import FROM_A_PARENT, MINIMIZE, Config, State, Trial
from nago.data.formats.published import BUILT_IN
from nago.study import journal
from nago.study.journal import UnusableResult, plain_metrics, require_finite
from nago.study.manifest import CUSTOM_TASK, STUDY_FILE, Manifest, StudySettings
from nago.study.results import Results
from nago.study.study import Study

CONFIGS, RESULTS = "configs.json", "results.json"
MAX_BYTES = 2**30
IMPORTED = "imported from hpbandster"
ConfigId = tuple[int, ...]


def export_hpbandster(study: Results, folder: Path) -> list[Path]:
    """The trials that have ended, with the first objective as `loss` and all metrics as `info`.

    HpBandSter minimises, so a maximised objective is negated.
    A promotion keeps its config's id. An id has one result a budget there, so each further sample gets its own.
    """
    ids: dict[int, ConfigId] = {}
    taken: set[tuple[ConfigId, int]] = set()
    opened, configs, results = Counter[int](), [], []
    for trial in study.trials:
        id = None if trial.parent is None or trial.source in FROM_A_PARENT else ids.get(trial.parent)
        if id is None or (id, trial.budget) in taken:
            id = (bracket := trial.bracket or 0), 0, opened[bracket]
            opened[bracket] += 1
            configs.append([id, trial.config, {"model_based_pick": trial.source == "model"}])
        ids[trial.id] = id
        taken.add((id, trial.budget))
        if trial.finished is not None:
            start, done = trial.finished - trial.cost, trial.state is State.DONE
            result = {"loss": study.goal.losses(trial.metrics)[0], "info": trial.metrics} if done else None
            times = {"submitted": start, "started": start, "finished": trial.finished}
            results.append([id, float(trial.budget), times, result, trial.error and printable(trial.error)])
    for name, lines in (CONFIGS, configs), (RESULTS, results):
        files.write_bytes(folder / name, "".join(f"{json.dumps(line)}\n" for line in lines).encode())
    return [folder / CONFIGS, folder / RESULTS]


def _lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place and value. A last line that a crash tore is left out."""
    lines = files.read_bytes(path, MAX_BYTES).splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{path}, line {number},", json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.endswith(b"\n") or number == 1:
                raise ConfigError(f"{path}, line {number}, is not one JSON value in UTF-8: {error}.") from error


def _infinity(constant: str) -> float:
    if constant == "NaN":
        raise ValueError("a config holds NaN")
    return float(constant)


def _configs(path: Path, names: Mapping[str, Any]) -> dict[ConfigId, tuple[Config, str]]:
    """Each id's config, and what chose it."""
    found: dict[ConfigId, tuple[Config, str]] = {}
    for place, line in _lines(path):
        with files.intact(place):
            id, config, *rest = line  # HpBandSter reads lines with and without the third part.
            renamed = {str(names.get(key, key)): value for key, value in config.items()}
            json.loads(json.dumps(renamed), parse_constant=_infinity)
            if len(renamed) < len(config):
                raise ConfigError(f"rename gives two keys of {place} one name. Choose another.")
            if found.get(tuple(id), (renamed,))[0] != renamed:
                raise ConfigError(f"{place} gives the id {show(id)} a second config. Keep each run's logs apart.")
            picked = any(isinstance(info, dict) and info.get("model_based_pick") for info in rest)
            found[tuple(id)] = renamed, "model" if picked else "random"
    keys = {key for config, _ in found.values() for key in config}
    if unused := [old for old, new in names.items() if str(new) not in keys]:
        raise ConfigError(f"No config has the key {show(unused[0])} to rename. They have {show(sorted(keys))}.")
    return found


def _ended(trial: Trial, result: Mapping[str, Any] | None, exception: object) -> Trial:
    if result is None or exception:
        return replace(trial, state=State.FAILED, error=printable(exception or "It gave no result."))
    info = result.get("info")
    named = info if isinstance(info, Mapping) else {} if info is None else {"info": info}
    try:
        require_finite(metrics := plain_metrics({**named, "loss": result["loss"]}, ["loss"]), ["loss"])
    except UnusableResult as error:
        return replace(trial, state=State.FAILED, error=str(error))
    return replace(trial, state=State.DONE, metrics=metrics)


def import_hpbandster(
    logs: str | os.PathLike[str], output: str | os.PathLike[str], *, rename: object = (), budget_scale: object = 1
) -> Study:
    """Make a study of the folder `logs`, to view it and for `start_from`. It cannot be resumed, and minimises `loss`.

    `rename` maps the logs' keys to ours. Budgets are multiplied by `budget_scale`, and rounded to whole epochs.
    """
    source, folder = values.path("logs", logs), values.path("output", output)
    configs = _configs(source / CONFIGS, values.pairs("rename", rename))
    scale, trials = values.positive("budget_scale", budget_scale), list[Trial]()
    last: dict[ConfigId, int] = {}
    budgets: dict[int, float] = {}
    for place, line in _lines(source / RESULTS):
        with files.intact(place):
            id, given, times, result, exception = line
            if (id := tuple(id)) not in configs:
                raise ConfigError(f"{place} has a result for {show(id)}, which {CONFIGS} lacks. Give one run's files.")
            budget = round(exact := values.positive(f"The budget in {place}", given) * scale)
            if not budget or abs(budgets.setdefault(budget, exact) / exact - 1) > 1e-6:
                raise ConfigError(
                    f"{place} has the budget {given}, which rounds to {budget}, as "
                    f"{'another one does' if budget else 'no budget may'}. Raise --budget-scale."
                )
            start, end = (values.number(f"A time in {place}", times[key]) for key in ("started", "finished"))
            (config, chosen), parent = configs[id], last.get(id)
            trial = Trial(config, budget, chosen if parent is None else "promotion", int(id[0]), parent, id=0, seed=0)
            last[id] = len(trials)
            trials.append(
                _ended(replace(trial, id=last[id], cost=max(0, end - start), finished=end), result, exception)
            )
    if not trials:
        raise ConfigError(f"{source / RESULTS} holds no result. Give the folder of a search that has some.")

    settings = StudySettings(
        method=IMPORTED,
        objectives=["loss"],
        directions=[MINIMIZE],
        budgets=sorted(budgets),
        seed=0,
        task=CUSTOM_TASK,
        shape=BUILT_IN["cifar10"].shape,
        repeats=1,
        start_from=[],
    )
    files.refuse_foreign(folder, STUDY_FILE)
    with files.writing_to(folder):
        if (folder / STUDY_FILE).exists() and Manifest.read(folder).settings.method != IMPORTED:
            raise ConfigError(f"{folder} is a study already. Choose another --output.")
        if (earlier := journal.read(folder / journal.JOURNAL)) != trials[: len(earlier)]:
            raise ConfigError(f"{folder} holds other logs, or these with other settings. Choose another --output.")
        Manifest(settings, {"configspace": {}}, {"trials": len(trials)}, {}).write(folder)
        journal.write(folder / journal.JOURNAL, trials)
    return Study(output)
