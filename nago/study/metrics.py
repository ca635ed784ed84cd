"""Turn whatever a task returned into plain JSON metrics."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nago.errors import show

MAX_METRIC_BYTES = 2**20


class UnusableResult(ValueError):
    pass


def _listed(value: Any) -> Any:
    """Tensors, arrays and NumPy's scalars have `tolist`; Decimal and Fraction become floats."""
    return value.tolist() if hasattr(value, "tolist") else value.__float__()


def _plain(key: object, value: object) -> Any:
    try:
        text = json.dumps(value, default=_listed)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UnusableResult(f"The metric {show(key)} is {show(value)}, which is not a number or plain JSON.") from None
    if len(text) > MAX_METRIC_BYTES:
        raise UnusableResult(f"The metric {show(key)} takes more than {MAX_METRIC_BYTES:,} bytes. Store it elsewhere.")
    plain = json.loads(text, parse_constant=lambda _: None)
    return plain[0] if hasattr(value, "tolist") and isinstance(plain, list) and len(plain) == 1 else plain


def plain_metrics(result: object, objective: str) -> dict[str, Any]:
    """A bare number counts as `objective`. NaN and infinity become None, since JSON has neither."""
    named = result if isinstance(result, Mapping) else {objective: result}
    return {str(key): _plain(key, value) for key, value in named.items()}


def require_finite(metrics: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in names:
        if name not in metrics:
            raise UnusableResult(
                f"The result lacks {name!r}; it has {show(list(metrics))}. Return it, or set objectives."
            )
        if not isinstance(metrics[name], int | float) or not math.isfinite(metrics[name]):
            detail = "" if metrics[name] is None else f": {show(metrics[name])}"
            raise UnusableResult(f"{name!r} is not a finite number{detail}.")
