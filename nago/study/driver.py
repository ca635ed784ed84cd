"""The loop that hands a study's trials to an engine."""

from collections.abc import Callable

from nago.engines import Engine
from nago.errors import SearchError
from nago.study.study import Study
from nago.study.tasks import Task
from nago.trial import State, Trial

FIRST_FAILURES, LATER_FAILURES = 8, 25
"""How many trials may fail in a row before the first success, and after it."""


def drive(study: Study, task: Task, engine: Engine, on_trial: Callable[[Study, Trial], object] | None) -> None:
    """Run trials until the study's limits are reached. `on_trial` hears of each when it starts and when it ends."""
    notify = on_trial or (lambda study, trial: None)
    in_hand, failures = 0, 0
    succeeded = any(trial.state is State.DONE for trial in study.trials)
    while failures < (LATER_FAILURES if succeeded else FIRST_FAILURES):
        while in_hand < engine.slots and (trial := study.next_trial()):
            engine.submit(trial.id, task.job(trial))
            in_hand += 1
            notify(study, trial)
        if not in_hand:
            if succeeded or not study.trials:
                return
            break
        for id, outcome in engine.wait().items():
            in_hand -= 1
            ended = study.tell(id, outcome.value, error=outcome.error, cost=outcome.seconds, finished=outcome.finished)
            task.tidy(ended)
            succeeded |= ended.state is State.DONE
            failures = 0 if ended.state is State.DONE else failures + 1
            notify(study, ended)
    last = [trial for trial in study.trials if trial.state is State.FAILED][-1]
    count = f"The last {failures}" if succeeded else f"All {len(study.trials)}"
    raise SearchError(f"{count} trials failed, so the search stopped. Trial {last.id}: {last.error}")
