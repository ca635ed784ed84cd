"""Really train stages on frozen trunks, for a table on which ranking_replay.py compares ways to search.

DATA has train/<class>/. Its last images judge, and no search sees them. Each of the trunks that probes choose within
37 MFLOPs has six kinds of stages. Each of those trains briefly once, and in full with two seeds.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from common import held_out_images, record, recorded

from nago.core import seeds
from nago.models.spec import SampledModel
from nago.settings import Execution
from nago.study.request import Request, search_options
from nago.train.fit import run_training, scores_on
from nago.train.spec import DataSpec, RecipeChoices, TrainingSpec, resolve_recipe

OPS, NODES = ("depthwise3x3", "sep_conv3x3", "conv3x3"), (1, 3)
FULL_IMAGES, MOST_TRAINED = 9_000, 3_000


def trained(model: SampledModel, data: DataSpec, epochs: int, seed: int) -> dict[str, float]:
    recipe = resolve_recipe(RecipeChoices({"epochs": epochs, "augment": "none"}), data.chosen.info)
    spec = TrainingSpec(model, data, recipe, Execution(), seed)
    started = time.process_time()
    result = run_training(spec)
    seconds = time.process_time() - started
    judge = DataSpec.of({"dataset": data.source, "image_size": model.image_size}, 0).whole.test
    return {key: result.metrics[key] for key in ("val_error", "val_loss")} | {
        "train_loss": sum(epoch["train_loss"] for epoch in result.history) / epochs,
        "judged_error": scores_on(result.model, spec, judge).validation()["error"],
        "seconds": seconds,
    }


def rows_of(folder: Path) -> Iterator[dict[str, Any]]:
    settings = {"dataset": folder, "trunks": "auto", "space": "hnag-small", "limits": {"flops": 3.7e7}}
    request = Request(search_options(settings), trains=True, known=None, load=True)
    space, count = request.space, min(MOST_TRAINED, len(request.data.chosen.train))
    full = 3 * round(FULL_IMAGES / count / 3)
    for place, start in enumerate(space.suggestions()):
        data = None
        for op, nodes in itertools.product(OPS, NODES):
            config = space.domain.complete(start | {"op": op, "bottom_n": nodes}, seeds.stream(0))
            model = SampledModel(space.candidate(config, 0).architecture)
            if data is None:
                given = {"dataset": folder, "image_size": model.image_size, "train_size": count}
                data = DataSpec.of(given, 0, for_search=True).for_model(model)
                maps = trained(model, data, 1, 0)["seconds"]
            short, *long = (trained(model, data, *run) for run in ((full // 3, 0), (full, 1), (full, 2)))
            row = {"trunk": place, "label": config["trunk"], "op": op, "nodes": nodes, "maps_seconds": maps}
            yield row | {"val_size": len(data.chosen.validation), "short": short, "full": long}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--per-class", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.name not in recorded("ranking_table"):
        with held_out_images(args.data, args.per_class) as folder:
            rows = list(rows_of(folder))
        record("ranking_table", recorded("ranking_table") | {args.name: rows})
