"""nago auto."""

from typing import Any

import nago
from nago.cli import console
from nago.cli.command import Report


def auto(**settings: Any) -> Report:
    """Search, train and export the best model that --max-hours allow. The same command again resumes."""
    metrics = nago.auto(**settings).metrics
    shown = [
        metrics["verdict"],
        f"It has {metrics['params']:,} parameters and {metrics['flops']:,} FLOPs. "
        f"All this took {console.duration(metrics['seconds'])}.",
        f"Written: {', '.join(metrics[key] for key in ('output', 'onnx', 'report') if metrics[key])}.",
    ]
    return Report(metrics, shown, console.call("eval", metrics["output"], plugin=settings.get("plugins")))
