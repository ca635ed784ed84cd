"""On one thread, in turns: computing maps against timm in eager PyTorch, and fine-tuning against a plain loop.

Then the memory of a training on a trunk at ten times the images. SCRIPTS holds `transfer.py`, whose `finetune` is that
loop. DATA has train/<class>/ and test/<class>/.
"""

import argparse
import importlib
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from common import first_images, record, recorded, spread

import nago
from nago.models import weights
from nago.models.cut import CutModel
from nago.models.trunk import create_trunk, measured_trunk
from nago.train.device import prepared
from nago.train.fit import plan_training, run_training
from nago.train.maps import FrozenTrunk

MODEL = "timm/mobilenetv3_small_100.lamb_in1k"
TRUNKS = [(MODEL, 4, 128), ("timm/mobilenetv3_large_100.ra_in1k", 4, 64), ("timm/efficientnet_b0.ra_in1k", 2, 64)]
ROUNDS, IMAGES, WARM_UP, TUNED_SECONDS = 3, 256, 4, 4


def cut_of(name: str, cut: int, side: int) -> Any:
    return measured_trunk(weights.fetched(weights.described(name)), cut, (3, side, side))


@torch.no_grad()
def rate(compute: Callable[[torch.Tensor], object], images: torch.Tensor, batch: int) -> float:
    compute(images[:batch])
    started = time.process_time()
    for part in images.split(batch):
        compute(part)
    return len(images) / (time.process_time() - started)


def maps(folder: Path, name: str, cut: int, side: int) -> dict[str, Any]:
    trunk = cut_of(name, cut, side)
    spec = plan_training(CutModel(trunk, is_frozen=True), {"dataset": folder, "device": "cpu"})
    eager = create_trunk(trunk, is_pretrained=True).to(memory_format=torch.channels_last)
    ours = FrozenTrunk(create_trunk(trunk, is_pretrained=True), trunk, spec.data, spec.execution)
    images = torch.randn(IMAGES, 3, side, side).contiguous(memory_format=torch.channels_last)
    best = max((4, 8, 16, 32, 64, 128), key=lambda batch: rate(eager, images, batch))
    pairs = [(rate(ours, images, 64), rate(eager, images, best)) for _ in range(ROUNDS)]
    expected = eager(images[:8])
    gap = float((ours(images[:8]) - expected).abs().max() / expected.abs().max())
    return compared(pairs) | {"trunk": trunk.label, "best_batch": best, "gap": gap}


def compared(pairs: list[tuple[float, float]]) -> dict[str, Any]:
    ours, theirs = map(spread, zip(*pairs, strict=True))
    return {"nago": ours["mean"], "baseline": theirs["mean"], "ratio": spread([own / other for own, other in pairs])}


def speed_of(steps: list[float]) -> float:
    return 32 * (len(steps) - WARM_UP - 1) / (steps[-1] - steps[WARM_UP])


def fine_tuning(folder: Path, transfer: Any) -> tuple[float, float]:
    """Images a second, both with shifts and flips, in batches of 32."""
    images, labels = transfer.read(folder / "train", 128)
    theirs, ours, augmented = [], [], transfer.augmented
    with mock.patch.object(transfer, "augmented", lambda *x: theirs.append(time.process_time()) or augmented(*x)):
        arguments = SimpleNamespace(model=MODEL.partition("/")[2], seconds=TUNED_SECONDS, flip=True)
        transfer.finetune(images, labels, int(labels.max()) + 1, arguments)
    settings = {"image_size": 128, "epochs": 1, "batch_size": 32, "augment": "crop", "compile": True}
    nago.fit(MODEL, folder, on_step=lambda *_: ours.append(time.process_time()), **settings)
    return speed_of(ours), speed_of(theirs)


def memory(data: Path, per_class: int, cache: str) -> float:
    """The peak, in MiB, of the memory that is the process's own. The system may drop pages of the cache's files."""
    torch.set_num_threads(1)
    peaks = []

    def look(*_: object) -> None:
        peaks.append(int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)

    with first_images(data, per_class) as folder, mock.patch.dict("os.environ", NAGO_CACHE=cache):
        spec = plan_training(CutModel(cut_of(MODEL, 4, 64), is_frozen=True), {"dataset": folder, "epochs": 1})
        run_training(spec, on_step=look)
    return max(peaks)


def all_maps(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Both sides keep their freed memory. Page faults would else halve PyTorch's speed at some batch sizes."""
    with first_images(args.data, 200) as folder, prepared(torch.device("cpu"), fused=True):
        return [maps(folder, *trunk) for trunk in TRUNKS]


def all_tunings(args: argparse.Namespace) -> dict[str, Any]:
    sys.path.append(str(args.scripts))
    with first_images(args.data, 100) as folder:
        return compared([fine_tuning(folder, importlib.import_module("transfer")) for _ in range(ROUNDS)])


def all_memory(args: argparse.Namespace) -> dict[int, float]:
    found = {}
    for per_class in 300, 3_000:
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one,
        ):
            found[per_class] = one.submit(memory, args.data, per_class, cache).result()
    return found


PARTS = {"maps": all_maps, "fine_tuning": all_tunings, "memory_mib": all_memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--scripts", type=Path, required=True)
    parser.add_argument("--part", choices=list(PARTS), action="append", help="Default: all. Others keep their results.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for part in args.part or PARTS:
        record("trunk_speed", recorded("trunk_speed") | {part: PARTS[part](args)})
