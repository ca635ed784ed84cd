"""The loop that hands a study's trials to an engine."""

from collections.abc import Callable

from nago.engines import Dispatcher
from nago.errors import SearchError
from nago.study.study import Study
from nago.study.tasks import Task
from nago.trial import State, Trial

FIRST_FAILURES, LATER_FAILURES = 8, 25
"""How many trials may fail in a row before the first success, and after it. No more start after that."""


def drive(study: Study, task: Task, jobs: Dispatcher, on_trial: Callable[[Study, Trial], object] | None) -> None:
    """Run trials until the study's limits are reached. `on_trial` hears of each when it starts and when it ends."""
    notify = on_trial or (lambda study, trial: None)
    failures, succeeded = 0, any(trial.state is State.DONE for trial in study.trials)
    has_more = True  # After a no, only a new result can change the answer.
    while True:
        is_failing = failures >= (LATER_FAILURES if succeeded else FIRST_FAILURES)
        while has_more and not is_failing and jobs.has_room:
            if trial := study.next_trial():
                jobs.start(trial.id, task.job(trial))
                notify(study, trial)
            has_more = trial is not None
        if not jobs:
            break
        for id, outcome in jobs.outcomes():
            times = {"cost": outcome.seconds, "finished": outcome.finished}
            ended = study.tell(id, outcome.value, error=outcome.error, lost=bool(outcome.fault), **times)
            task.tidy(ended)
            has_more = True
            succeeded |= ended.state is State.DONE
            failures = 0 if ended.state is State.DONE else failures + 1
            notify(study, ended)
    if is_failing or (study.trials and not succeeded):
        last = [trial for trial in study.trials if trial.state is State.FAILED][-1]
        count = f"The last {failures}" if succeeded else f"All {len(study.trials)}"
        raise SearchError(f"{count} trials failed, so the search stopped. Trial {last.id}: {last.error}")
