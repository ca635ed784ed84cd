"""Train InceptionTime on sets of signals, each on one core, to set beside what race.py measures of `nago auto`.

SET is an .npz of the UCR archive with its official split. Finished runs are not repeated.
"""

import argparse
from pathlib import Path

import torch
from common import record, recorded

import nago

BASELINE, SECONDS = "inceptiontime", 630


def baseline(dataset: Path) -> dict[str, object]:
    """Its epochs follow from a timing on training rows alone."""
    data = nago.load_dataset(dataset, test=False)
    timing = nago.fit(BASELINE, data.for_search(256, 16, seed=0), epochs=3, device="cpu")
    epochs = round(SECONDS * timing.history[-1]["images_per_second"] / len(data.train))
    metrics = nago.fit(BASELINE, dataset, epochs=epochs, device="cpu").metrics
    return {key: metrics[key] for key in ("test_accuracy", "epochs", "params", "flops", "train_seconds")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, metavar="SET")
    torch.set_num_threads(1)
    for dataset in parser.parse_args().sets:
        if dataset.stem not in recorded("signals"):
            record("signals", recorded("signals") | {dataset.stem: baseline(dataset)})
