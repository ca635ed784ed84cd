"""Say what a search would do."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from nago.core import files
from nago.methods.schedules import Hyperband, bracket_plan
from nago.settings import SEARCH, SearchOptions
from nago.study.driver import checked_request
from nago.study.functions import Function
from nago.study.manifest import STUDY_FILE
from nago.study.request import search_options
from nago.study.results import planned
from nago.study.study import Known

if TYPE_CHECKING:
    from nago.settings.keywords import SearchKeywords


@SEARCH.document
def plan_search(
    *,
    estimate: bool = False,
    dataset: Any = None,
    task: Function | None = None,
    known: Known | None = None,
    **settings: Unpack["SearchKeywords"],
) -> dict[str, Any]:
    """Check the settings of `search`, and say what it would do. Nothing is written, decoded or downloaded.

    With `estimate`, a few training steps are timed on this machine, which gives `device_hours`. Trunks are not
    timed, since that would need their weights.
    """
    return plan_of(search_options({**settings, "dataset": dataset}), estimate, task, known)


def plan_of(
    options: SearchOptions, estimate: bool, task: Function | None = None, known: Known | None = None
) -> dict[str, Any]:
    request, _ = checked_request(task, known, options, load=False)
    manifest = request.manifest
    if folder := request.common.output:
        files.refuse_foreign(folder, STUDY_FILE)
        if request.resumed:
            wanted = manifest.frozen()
            files.refuse_changes(folder, request.resumed.frozen(), request.resumed.frozen() | wanted)
    budgets = manifest.settings.budgets
    plan = planned(manifest)
    brackets = len(budgets) if request.method.schedule is Hyperband and not request.method.optimizer else 0
    found: dict[str, Any] = manifest.settings.to_dict() | {
        "engine": request.engine.name,
        "parallel": request.engine.parallel,
        **request.space.plan(),
        "limits": manifest.limits,
        "baselines": manifest.baselines,
        "brackets": [list(bracket_plan(budgets, bracket).values()) for bracket in range(brackets)],
        "trials_by_budget": None if plan is None else {str(budget): plan.count(budget) for budget in budgets},
        "trials": None if plan is None else len(plan),
        "total_epochs": None if plan is None else sum(plan),
        "max_hours": manifest.stop.get("max_hours"),
    }
    if estimate and request.trains and not request.space.pretrained():
        from nago.study.timing import estimate_hours

        elsewhere = request.engine.is_remote and request.execution.device != "cpu"
        here = replace(request.execution, device="auto") if elsewhere else request.execution
        found |= estimate_hours(manifest, here, found["total_epochs"])
    return found
