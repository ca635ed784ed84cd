"""Why trials failed, and what their configs have in common."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nago.core import values
from nago.core.trial import Config, State, Trial, config_key
from nago.methods.base import is_finite_number
from nago.reporting.parts import Finding, Section
from nago.reporting.subjects import Subject, label

_IDS_SHOWN, _CONFIGS_SHOWN, _TRAITS_SHOWN = 10, 3, 4
_FEWEST_FOR_A_RANGE = 4
NOTABLE_SHARE = 0.1
"""From this share of failed trials on, the report opens with them."""


def _cause(trial: Trial) -> str:
    error = trial.error or ""
    if trial.state is State.REJECTED:
        return "rejected before training"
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
    if len(found) < _FEWEST_FOR_A_RANGE or len(others) < 2 or not all(map(is_finite_number, found + others)):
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
    shared = [key for key in keys if len({repr(config[key]) for config in failed}) == 1]
    alike = [config for config in done if all(repr(config.get(key)) == repr(failed[0][key]) for key in shared)]
    bounds = filter(None, (_trait(key, failed, alike) for key in keys if key not in shared))
    if rare and rare[0][0] and (bound := next(bounds, None)):  # A value does harm only beyond a bound on another key.
        rare = [(0, " and ".join([*(text for _, text in rare), bound[1]]))]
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


def failed_share(subject: Subject) -> float:
    ended = [trial.state for trial in subject.study.trials if trial.state is not State.RUNNING]
    return ended.count(State.FAILED) / max(1, len(ended))


def chief_failure(subject: Subject) -> Finding:
    """The commonest cause, for a study in which trials have failed."""
    row = next(row for row in failures([subject]).rows if row["trials"])
    last = (row["last message"] or "").strip().rpartition("\n")[2]
    shared = f" They have {'; '.join(row['in common'].splitlines())}." if row["in common"] else ""
    return Finding("What failed", f"{row['count']:,} ended as: {row['cause']}.{shared} The last one said: {last}")


def failures(subjects: Sequence[Subject]) -> Section:
    about = "A lost trial says nothing about its config. A proposal that is rejected is no trial, and costs nothing."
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
