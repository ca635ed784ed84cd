"""Compare onnxruntime's logits with PyTorch's, on random points of hnag-full at 8 to 224 px."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import networkx as nx
import onnxruntime
import torch
from common import record
from properties import draw, images_for

import nago


def gaps(arch: nago.Architecture, path: Path, damped: bool = False) -> dict[str, float]:
    """The largest difference of a logit from PyTorch's float32: in onnxruntime, and in PyTorch's own float64.

    BatchNorm's weights have moved, and it has the statistics of a batch that holds the test images. An untrained deep
    network then amplifies rounding with every layer, which would hide a fault. `damped` doubles the variances.
    """
    torch.manual_seed(0)
    model, batch = nago.create_model(arch, tuned=False), images_for(arch, max(6, 4096 // arch.image_size**2))
    images = batch[:3]
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1 if weight.ndim == 1 else 0)
        for module in model.modules():
            module.momentum = 1.0
        model(batch)
        for name, buffer in model.named_buffers():
            buffer.mul_(2 if damped and name.endswith("running_var") else 1)
        expected = model.eval()(images).numpy()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(nago.export(model, path), options)
        found = [session.run(None, {"images": images[:count].numpy()})[0] for count in (1, 3)]
        exact = model.double()(images.double()).numpy()
    return {
        "onnxruntime": max(float(abs(logits - expected[: len(logits)]).max()) for logits in found),
        "float64": float(abs(exact - expected).max()),
        "largest logit": float(abs(expected).max()),
        "depth": nx.dag_longest_path_length(arch.to_networkx()),
    }


def run(count: int, path: Path) -> dict[str, Any]:
    rows, refused = [], {}
    for seed in range(count):
        try:
            rows.append(gaps(draw(seed)[0], path))
        except nago.ConfigError as error:
            refused[seed] = str(error)
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    found = {key: {"median": statistics.median(column), "worst": max(column)} for key, column in columns.items()}
    return {"samples": count, "refused": refused} | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60)
    with tempfile.TemporaryDirectory() as folder:
        record("export_agreement", run(parser.parse_args().count, Path(folder, "model.onnx")))
