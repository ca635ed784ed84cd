"""The section on trials that failed, and on what their configs have in common."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nago import values
from nago.reporting.parts import Section
from nago.reporting.subjects import Subject, label
from nago.study.estimates import is_finite_number
from nago.trial import Config, State, Trial, config_key

_IDS_SHOWN, _CONFIGS_SHOWN, _TRAITS_SHOWN = 10, 3, 4
_FEWEST_FOR_A_RANGE = 4


def _cause(trial: Trial) -> str:
    error = trial.error or ""
    if trial.state is State.REJECTED:
        return "turned away before training"
    if trial.lost:
        return "timed out" if "trial_timeout" in error else "lost with its worker"
    if re.search("out of memory|MemoryError", error, re.IGNORECASE):
        return "out of memory"
    if re.search("^Training diverged|is not a finite number", error):
        return "diverged"
    raised = re.findall(r"^([\w.]+): ", error, re.MULTILINE)  # The last is that of a traceback.
    return raised[-1] if raised else "other"


def _trait(key: str, failed: Sequence[Config], done: Sequence[Config]) -> tuple[int, str] | None:
    """A value that all `failed` have, or a bound that parts them from all `done`. It comes with its count in `done`."""
    found = [config[key] for config in failed]
    others = [config[key] for config in done if key in config]
    if len(set(map(repr, found))) == 1:
        return list(map(repr, others)).count(repr(found[0])), f"{key}={label(found[0])}"
    if min(len(found), len(others)) < _FEWEST_FOR_A_RANGE or not all(map(is_finite_number, found + others)):
        return None
    if min(found) > max(others):
        return 0, f"{key} of {values.text(min(found))} or more"
    return (0, f"{key} of {values.text(max(found))} or less") if max(found) < min(others) else None


def _in_common(failed: Sequence[Config], done: Sequence[Config]) -> str | None:
    """What several configs that failed share, and not all that finished. The rarest among those comes first."""
    if len(failed) < 2:
        return None
    keys = [key for key in failed[0] if all(key in config for config in failed)]
    traits = sorted(filter(None, (_trait(key, failed, done) for key in keys)))
    if not done:
        return "\n".join(text for _, text in traits[:_TRAITS_SHOWN]) or None
    rare = [(count, text) for count, text in traits if count < len(done)][:_TRAITS_SHOWN]
    return "\n".join(f"{text} (in {count:,} of {len(done):,} configs that finished)" for count, text in rare) or None


def _distinct(trials: Sequence[Trial]) -> list[Trial]:
    """One for each config."""
    return list({config_key(trial.config): trial for trial in trials}.values())


def _configs(trials: Sequence[Trial]) -> str:
    lines = [
        f"trial {trial.id}: " * (trial.state is State.FAILED) + values.text(trial.config)
        for trial in trials[-_CONFIGS_SHOWN:]
    ]
    hidden = len(trials) - len(lines)
    return "\n".join(lines + [f"and {hidden:,} more"] * bool(hidden))


def failures(subjects: Sequence[Subject]) -> Section:
    about = "A lost trial says nothing about its config. A proposal that is turned away is no trial, and costs nothing."
    section = Section("failures", "Failures by cause", about)
    for subject in subjects:
        trials = subject.study.trials
        causes: dict[str, list[Trial]] = defaultdict(list)
        for trial in [one for one in trials if one.state is State.FAILED] + subject.study.rejections:
            causes[_cause(trial)].append(trial)
        if not causes:
            section.notes.append(f"Nothing has failed in {subject.name}.")
            continue
        done = [one.config for one in _distinct([trial for trial in trials if trial.state is State.DONE])]
        for cause, failed in sorted(causes.items(), key=lambda entry: -len(entry[1])):
            ids = [str(trial.id) for trial in failed if trial.state is State.FAILED]
            blamed = _distinct([trial for trial in failed if not trial.lost or cause == "timed out"])
            row: dict[str, Any] = {"study": subject.name, "cause": cause, "count": len(failed)}
            row["trials"] = ", ".join(ids[:_IDS_SHOWN] + ["…"] * (len(ids) > _IDS_SHOWN))
            row["last message"] = failed[-1].error
            row["in common"] = _in_common([trial.config for trial in blamed], done)
            row["configs"] = _configs(blamed) or None
            section.rows.append(row)
    return section
