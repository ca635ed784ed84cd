"""Say what a search would do."""

from dataclasses import replace
from typing import Any

from nago import files
from nago.optimizers import METHODS
from nago.optimizers.schedules import Hyperband, bracket_plan
from nago.study import journal
from nago.study.launch import checked_request
from nago.study.manifest import MANIFEST
from nago.study.results import planned


def plan_search(*, estimate: bool = False, **settings: Any) -> dict[str, Any]:
    """Check the settings of `search`, and say what it would do. Nothing is written, decoded or downloaded.

    With `estimate`, a few training steps are timed on this machine, which gives `device_hours`.
    """
    request, _ = checked_request(settings.pop("task", None), settings.pop("known", None), settings)
    manifest = request.manifest(request.describe())
    if request.folder:
        files.refuse_foreign(request.folder, MANIFEST)
        if request.stored and journal.has_trials(request.folder):
            files.refuse_changes(
                request.folder, request.stored.frozen() | {"dataset": None, "split": None}, manifest.frozen()
            )
    budgets, blueprint = request.budgets, manifest.blueprint
    plan, halving = planned(manifest), request.method in METHODS and METHODS[request.method].schedule is Hyperband
    timing = {}
    if estimate and request.training:
        from nago.study.timing import estimate_hours

        elsewhere = request.engine.is_remote and request.execution.device != "cpu"
        here = replace(request.execution, device="auto") if elsewhere else request.execution
        timing = estimate_hours(manifest, here, sum(plan) if plan else None)
    return manifest.settings | {
        "engine": request.engine.name,
        "parallel": request.engine.parallel,
        "space": blueprint.name if blueprint else None,
        "max_params": blueprint.fixed["max_params"] if blueprint else None,
        "ranges": {key: str(span) for key, span in blueprint.ranges.items()} if blueprint else {},
        "limits": request.limits,
        "brackets": [list(bracket_plan(budgets, bracket).values()) for bracket in range(len(budgets) * halving)],
        "trials_by_budget": None if plan is None else {str(budget): plan.count(budget) for budget in budgets},
        "trials": None if plan is None else len(plan),
        "total_epochs": None if plan is None else sum(plan),
        "max_hours": request.stop.get("max_hours"),
        **timing,
    }
