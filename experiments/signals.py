"""`nago auto` on sets of signals, beside InceptionTime, each on one core.

SET is an .npz of the UCR archive with its official split. `auto` and `baseline` resume, and may run beside each other.
The baseline trains for as long as auto's final training may. `record` collects what has ended.
"""

import argparse
import json
from pathlib import Path

import torch
from common import record

import nago

HOURS = 0.5
BASELINE = "inceptiontime"
BASELINE_SECONDS = 0.35 * HOURS * 3600


def auto(dataset: Path, folder: Path) -> dict[str, object]:
    metrics = nago.auto(dataset, max_hours=HOURS, device="cpu", output=folder / "auto").metrics
    keys = "test_accuracy", "test_images", "epochs", "params", "flops", "seconds", "verdict"
    return {key: metrics[key] for key in keys} | {"trials": len(nago.load_study(folder / "auto" / "search").trials)}


def baseline(dataset: Path, folder: Path) -> dict[str, object]:
    """Its epochs follow from a timing on training rows alone."""
    data = nago.load_dataset(dataset, test=False)
    timing = nago.fit(BASELINE, data.for_search(256, 16, seed=0), epochs=3, device="cpu", output=folder / "timing")
    epochs = round(BASELINE_SECONDS * timing.history[-1]["images_per_second"] / len(data.train))
    metrics = nago.fit(BASELINE, dataset, epochs=epochs, device="cpu", output=folder / BASELINE).metrics
    return {key: metrics[key] for key in ("test_accuracy", "epochs", "params", "flops", "train_seconds")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["auto", "baseline", "record"])
    parser.add_argument("sets", nargs="+", type=Path, metavar="SET")
    parser.add_argument("--output", type=Path, default=Path("runs/signals"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    folders = {dataset: args.output / dataset.stem for dataset in args.sets}
    if args.step == "record":
        ended = {
            folder.name: {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
            for folder in folders.values()
        }
        record("signals", ended)
        return
    for dataset, folder in folders.items():
        result = (auto if args.step == "auto" else baseline)(dataset, folder)
        (folder / f"{args.step}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
