"""Compare onnxruntime's logits with PyTorch's, on random points of hnag-full at 8 to 224 px."""

import argparse
import statistics
import tempfile
from pathlib import Path

import onnxruntime
import torch
from common import record
from properties import draw, images_for

import nago


def gap(arch: nago.Architecture, path: Path) -> float:
    """The largest difference of a logit. BatchNorm has a real batch's statistics, and its weights have moved."""
    torch.manual_seed(0)
    model, images = nago.create_model(arch, tuned=False), images_for(arch, 3)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1 if weight.ndim == 1 else 0)
        for module in model.modules():
            module.momentum = 1.0
        model(torch.randn(max(4, 4096 // arch.image_size**2), *images.shape[1:]))
        expected = model.eval()(images).numpy()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(nago.export(model, path), options)
    found = [session.run(None, {"images": images[:count].numpy()})[0] for count in (1, 3)]
    return max(float(abs(logits - expected[: len(logits)]).max()) for logits in found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60)
    with tempfile.TemporaryDirectory() as folder:
        gaps = [gap(draw(seed)[0], Path(folder, "model.onnx")) for seed in range(parser.parse_args().count)]
    over = sum(found > 1e-4 for found in gaps)
    record(
        "export_agreement",
        {"samples": len(gaps), "median": statistics.median(gaps), "worst": max(gaps), "over_1e-4": over},
    )
