"""Compare this checkout with another: whether seeds give the same trials and weights, and what starting up costs.

Each figure is the median of rounds in which the two take turns, and each round is a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parents[1]
TIMED = {
    "import nago": "import nago",
    "nago --help": "from nago.cli import app; app(['--help'], standalone_mode=False)",
    "import nago.fit": "import nago; nago.fit",
    "import nago.search": "import nago; nago.search",
}
TRIALS = """
import json, time, ConfigSpace, nago
def seconds_a_trial(trials, **settings):
    ends = []
    def note(study, trial):
        if trial.state != "running":
            ends.append(time.perf_counter())
    nago.search(method="random", trials=trials, on_trial=note, **settings)
    return (ends[-1] - ends[0]) / (trials - 1)
plane = ConfigSpace.ConfigurationSpace({"x": (0.0, 1.0)})
tiny = dict(space="hnag-small", pins="top_n=3,mid_n=1", max_params=6000, train_size=64, val_size=32, max_epochs=1)
print(json.dumps({
    "a trial of a function": seconds_a_trial(300, space=plane, task=lambda config, *_: config["x"]),
    "a trial that trains one step": seconds_a_trial(12, dataset="digits", compile=False, **tiny),
}))
"""
RESULTS = """
import hashlib, json, nago
def weights(model):
    return hashlib.sha256(b"".join(x.numpy().tobytes() for x in model.state_dict().values())).hexdigest()
def trials(study):
    return [[one.config, one.budget, one.seed, one.metrics.get("val_loss", one.metrics)] for one in study.trials]
def cheap(config, budget, seed):
    return {"error": config["top_p"] * config["bottom_n"] / budget + seed % 7 / 70}
found = {}
small = dict(space="hnag-small", max_params=8000, dataset="digits")
for method, count in {"bohb": 40, "mf-bo": 12, "mobo": 9, "mobo-bnn": 9, "evolution": 40, "hpbandster": 30}.items():
    limits = {"flops": 2e5} if method == "bohb" else None
    found[method] = trials(nago.search(task=cheap, method=method, budgets=[1, 3], trials=count, limits=limits, **small))
quick = dict(compile=False, train_size=100, val_size=50)
study = nago.search(method="bohb", budgets=[1, 2], trials=4, ranges={"learning_rate": "0.01..0.1"}, **small, **quick)
found["training"] = trials(study)
for method, options in ("morph", {}), ("delta-nas", {"pairs": 4}), ("arch2vec-bo", {"pool": 8}):
    refined = nago.refine(study.best_architecture(), method=method, epochs=2, trials=8, **options, **quick)
    found[method] = trials(refined)
for name, model in {"sample": study.sample()[0], "speedrun": "speedrun", "resnet18": "resnet18"}.items():
    for recipe in "fast", "paper":
        result = nago.fit(model, epochs=1, recipe=recipe, output=name + recipe, **quick)
        found[f"{name}, {recipe}"] = weights(result.model)
tuned = nago.fit("speedrunfast", init_from="speedrunfast", epochs=1, train_size=100, compile=False)
found["fine-tuning"] = weights(tuned.model)
print(json.dumps(found))
"""


def run(checkout: Path, code: str) -> tuple[str, float]:
    """What the code prints, and its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, check=True
        )
        return done.stdout, time.perf_counter() - started


def seconds(checkout: Path) -> dict[str, float]:
    return {name: run(checkout, code)[1] for name, code in TIMED.items()} | json.loads(run(checkout, TRIALS)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["results", "seconds"])
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.part == "results":
        ours, theirs = (json.loads(run(checkout, RESULTS)[0]) for checkout in (HERE, args.other))
        for name in ours:
            print(f"{name}: {'the same' if ours[name] == theirs[name] else 'DIFFERENT'}")
        sys.exit(ours != theirs)
    rounds = [(seconds(HERE), seconds(args.other)) for _ in range(args.rounds)]
    for name in rounds[0][0]:
        ratios = [ours[name] / theirs[name] for ours, theirs in rounds]
        took = statistics.median(ours[name] for ours, _ in rounds)
        span = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {took:.4f} s, {statistics.median(ratios):.2f} times the other's ({span})")
