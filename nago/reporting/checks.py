"""The commands that add the evidence which a report lacks."""

from pathlib import Path

from nago import targets
from nago.methods import REGISTRY
from nago.reporting.commands import call
from nago.reporting.units import COSTS
from nago.searching.latency import OWN_FUNCTION
from nago.study.checks import fresh_folder
from nago.study.results import Results
from nago.train.run import follow

RANDOM_SAMPLES, FRESH_SAMPLES = 8, 3


def obstacle(study: Results) -> str | None:
    """Why no command can train as the study did, if none can."""
    manifest = study.manifest
    if not manifest.trains:
        return "its trials call a task of your own"
    if not manifest.dataset:
        return "it trained on arrays from Python"
    metrics = {*COSTS, *targets.named(manifest.settings.target).validation_metrics}
    has_own_metrics = not metrics.issuperset([*study.objectives, *manifest.limits])
    has_own_timer = manifest.settings.latency == OWN_FUNCTION
    if has_own_metrics or has_own_timer or manifest.settings.code:
        return "it ran with a function of your own"
    places = (follow(reference, study.folder) for reference in (manifest.dataset, manifest.data_dir))
    if gone := [place for place in places if isinstance(place, Path) and not place.exists()]:
        return f"its data are no longer at {gone[0]}"
    return None


def resume_command(study: Results, **changes: object) -> str | None:
    """None for a study that only Python can resume."""
    has_method = study.manifest.plugins or study.manifest.settings.method in REGISTRY.names()
    return call("search", study.folder.resolve(), **changes) if has_method and not obstacle(study) else None


def random_command(study: Results) -> str | None:
    return None if obstacle(study) else call("search", study.folder.resolve(), random_samples=RANDOM_SAMPLES)


def fresh_command(study: Results, trial: int) -> str | None:
    if obstacle(study):
        return None
    like_trials = {"epochs": study.trial(trial).budget, "train_size": study.manifest.settings.train_size}
    words = "train", study.folder.resolve(), "--trial", trial, "-n", FRESH_SAMPLES
    return call(*words, **like_trials, output=fresh_folder(study, trial))
