"""Other libraries' searches, and a rule without a model. Each trains through an Account until that raises Spent.

All get the table's budgets as their rungs. None can model a cost that is known beforehand, so they take it in the one
way that they offer: as `starts`, the configs to try first.
"""

import datetime
import itertools
import logging
import tempfile
from pathlib import Path
from typing import Any

import ConfigSpace as CS
import numpy as np
from methods_tables import MOST_STARTS, Account, Benchmark

Starts = list[dict[str, Any]]
SMAC_RANDOM_STARTS = 5
"""SMAC's default, ten for each key, would leave its model hardly a trial."""


def largest_first(benchmark: Benchmark, account: Account, seed: int) -> None:
    """Try the 32 largest configs briefly and the best four of them in full, and then the next 32."""
    configs = map(benchmark.config, benchmark.largest_first(seed))
    *shorter, full = benchmark.budgets
    while batch := list(itertools.islice(configs, MOST_STARTS)):
        if shorter:
            batch = sorted(batch, key=lambda config: account.train(config, shorter[0]))[:4]
        for config in batch:
            account.train(config, full, continued=True)


def _optuna(sampler: Any, benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    import optuna

    *shorter, full = benchmark.budgets
    factor = benchmark.factor
    pruner = optuna.pruners.HyperbandPruner(max(1, full // factor ** len(shorter)), full, factor)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(study_name=f"seed {seed}", sampler=sampler, pruner=pruner)  # The name picks brackets.
    for config in starts:
        study.enqueue_trial(config)
    while True:
        trial = study.ask()
        config = {
            key: trial.suggest_categorical(key, range(count)) if count else trial.suggest_float(key, 0, 1)
            for key, count in benchmark.keys.items()
        }
        for budget in shorter:
            trial.report(account.train(config, budget, continued=True), budget)
            if trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, account.train(config, full, continued=True))


def optuna_tpe(benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    """The default sampler with the Hyperband pruner."""
    from optuna.samplers import TPESampler

    _optuna(TPESampler(seed=seed), benchmark, account, seed, starts)


def optuna_gp(benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    """It learns nothing from pruned trials, so it is a peer where there is one budget."""
    from optuna.samplers import GPSampler

    _optuna(GPSampler(seed=seed), benchmark, account, seed, starts)


def _syne_tune(kind: Any, benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    from syne_tune.backend.trial_status import Trial
    from syne_tune.config_space import choice, uniform
    from syne_tune.optimizer.scheduler import SchedulerDecision

    logging.getLogger("syne_tune").setLevel(logging.ERROR)
    np.random.seed(seed)  # Its brackets and its Thompson sampling draw from the global state.
    scheduler = kind(
        {
            key: choice(list(map(str, range(count)))) if count else uniform(0, 1)
            for key, count in benchmark.keys.items()
        },
        metric="loss",
        time_attr="epoch",
        max_t=benchmark.budgets[-1],
        grace_period=benchmark.budgets[0],
        reduction_factor=min((high / low for low, high in itertools.pairwise(benchmark.budgets)), default=3),
        random_seed=seed,
        points_to_evaluate=[{key: str(x) if benchmark.keys[key] else x for key, x in one.items()} for one in starts],
    )
    for id in itertools.count():
        trial = Trial(id, scheduler.suggest().config, datetime.datetime.now())
        scheduler.on_trial_add(trial)
        config = {key: float(value) for key, value in trial.config.items()}
        for budget in benchmark.budgets:
            result = {"loss": account.train(config, budget, continued=True), "epoch": budget}
            if scheduler.on_trial_result(trial, result) == SchedulerDecision.STOP:
                break
        scheduler.on_trial_remove(trial)


def syne_tune_asha(benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    from syne_tune.optimizer.baselines import ASHA

    _syne_tune(ASHA, benchmark, account, seed, starts)


def syne_tune_cqr(benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    """ASHA with conformal quantile regression (Salinas et al., 2023)."""
    from syne_tune.optimizer.baselines import ASHACQR

    _syne_tune(ASHACQR, benchmark, account, seed, starts)


def smac(benchmark: Benchmark, account: Account, seed: int, starts: Starts) -> None:
    """Its multi-fidelity facade, which is Hyperband with a random forest; with one budget, the forest alone."""
    from smac import HyperparameterOptimizationFacade, MultiFidelityFacade, Scenario
    from smac.main.config_selector import ConfigSelector
    from smac.runhistory import TrialValue

    *shorter, full = benchmark.budgets
    facade = MultiFidelityFacade if shorter else HyperparameterOptimizationFacade
    rungs = {"min_budget": full / benchmark.factor ** len(shorter) - 0.1, "max_budget": full} if shorter else {}
    space = benchmark.space()
    with tempfile.TemporaryDirectory() as folder:
        scenario = Scenario(
            space, output_directory=Path(folder), deterministic=True, n_trials=10**4, seed=seed, **rungs
        )
        search = facade(
            scenario,
            lambda config, seed, budget=None: 0.0,  # It is asked and told, so this is never called.
            initial_design=facade.get_initial_design(
                scenario,
                n_configs=0 if starts else SMAC_RANDOM_STARTS,
                additional_configs=[CS.Configuration(space, config) for config in starts],
            ),
            intensifier=facade.get_intensifier(scenario, **({"eta": benchmark.factor} if shorter else {})),
            # By default it would fit its forest to a single full trial, and pass over all the short ones.
            config_selector=ConfigSelector(scenario, min_trials=len(benchmark.keys) + 1 if shorter else 1),
            logging_level=logging.ERROR,
        )
        while True:
            trial = search.ask()
            budget = min(benchmark.budgets, key=lambda budget: abs(budget - (trial.budget or full)))
            search.tell(trial, TrialValue(account.train(dict(trial.config), budget, continued=True)), save=False)


PEERS = {
    "optuna tpe": optuna_tpe,
    "optuna gp": optuna_gp,
    "syne-tune asha": syne_tune_asha,
    "syne-tune cqr": syne_tune_cqr,
    "smac": smac,
}
