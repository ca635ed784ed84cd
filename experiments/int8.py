"""Export five kinds of model in float32 and in int8, and beside them in ONNX Runtime's plain per-channel int8.

IMAGES has CIFAR-10 as train/<class>/ and test/<class>/, and SIGNALS is an .npz file. The trainings resume in RUNS.
"""

import argparse
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from common import files_by_class, nago_json, record, recorded
from onnxruntime import quantization

import nago
from nago.inference.onnx_file import OnnxFile
from nago.models.trunk import measured_trunk
from nago.models.weights import described, fetched

TRAINED, TESTED = 400, 500
"""The images of each class."""
MOBILENET = "timm/mobilenetv3_small_100.lamb_in1k"


def trainings(images: Path, signals: Path) -> dict[str, tuple[Any, dict[str, Any]]]:
    trunk = measured_trunk(fetched(described("timm/mobilenetv3_large_100.ra_in1k")), 4, (3, 64, 64))
    on_trunk = nago.TrunkGenerator(trunk, "chain:n=2", max_params=trunk.params + 200_000).sample(0, 64)
    from_scratch = nago.PlusGenerator("ws:n=4,k=2,p=0.5", 200_000, residual=True, stem_halvings=1).sample(0)
    pictures = {"dataset": images, "augment": "light"}
    return {
        "MobileNetV3-Small": (MOBILENET, pictures | {"image_size": 96, "epochs": 4}),
        "EfficientNet-B0": ("timm/efficientnet_b0.ra_in1k", pictures | {"image_size": 64, "epochs": 2}),
        "A generator on a trunk": (on_trunk, pictures | {"epochs": 6, "tune_epochs": 0}),
        "A generator from scratch": (from_scratch, pictures | {"epochs": 10}),
        "speedrun on signals": ("speedrun", {"dataset": signals, "epochs": 6}),
    }


def plainly_quantised(file: Path, data: nago.Dataset) -> float:
    """Its test accuracy."""
    batches = ({"images": inputs} for inputs, _ in OnnxFile.load(file).batches(data, data.train.divide(256, seed=0)[0]))
    plain = file.with_name("plain.onnx")
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(file, plain, reader, **options)
    return float(nago.evaluate(plain)["test_accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("signals", type=Path, metavar="SIGNALS")
    parser.add_argument("runs", type=Path, metavar="RUNS")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for part, count in ("train", TRAINED), ("test", TESTED):
        for file in (file for own in files_by_class(args.images / part) for file in own[:count]):
            (link := args.runs / "data" / part / file.parent.name / file.name).parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(file.resolve())
    for at, (name, (model, settings)) in enumerate(trainings(args.runs / "data", args.signals).items()):
        if name in recorded("int8"):
            continue
        run = args.runs / str(at)
        shape = nago.fit(model, output=run, **settings).model.input_shape
        with tempfile.TemporaryDirectory() as scratch:
            found = nago_json("export", run, "--int8", "--output", Path(scratch, "int8.onnx"))
            data = nago.load_dataset(settings["dataset"], image_size=shape[1:] if shape[2:] else None)
            found["plain_test_accuracy"] = plainly_quantised(nago.export(run, Path(scratch, "float.onnx")), data)
        kept = {key: value for key, value in found.items() if key not in ("output", "script")}
        record("int8", recorded("int8") | {name: kept})
