"""Turn whatever a task returned into plain JSON metrics."""

import io
import json
import math
import os
import sys
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from nago.errors import message_of, show

MAX_METRIC_BYTES = 2**20


class UnusableResult(ValueError):
    """A task's result that fails its trial."""


def _key(key: Any) -> str:
    return str(key.tolist() if hasattr(key, "tolist") else key)


def _plain(value: Any) -> Any:
    """Tensors and NumPy's types become Python's. A number that no float holds becomes None, and any object text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | bool) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if hasattr(value, "__float__"):
        is_finite = abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)
        return float(value) if is_finite else None
    if isinstance(value, Mapping):
        return {_key(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    if isinstance(value, io.IOBase):
        raise ValueError("it is an open file; return its path")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else message_of(value)


def _metric(key: object, value: object, is_number: bool) -> Any:
    try:
        plain = _plain(value)
    except Exception as error:  # A user's objects raise what they like.
        raise UnusableResult(f"The metric {show(key)} cannot be stored: {message_of(error)}.") from None
    if len(json.dumps(plain)) > MAX_METRIC_BYTES:
        raise UnusableResult(f"The metric {show(key)} takes more than {MAX_METRIC_BYTES:,} bytes. Store it elsewhere.")
    return _unwrapped(plain) if is_number or hasattr(value, "tolist") else plain


def _unwrapped(plain: Any) -> Any:
    """The only entry of nested lists, such as those of an array of shape (1, 1). Others stay as they are."""
    inner = plain
    while isinstance(inner, list) and len(inner) == 1:
        inner = inner[0]
    return plain if isinstance(inner, list) else inner


def _named(result: object, objectives: Collection[str], known: Container[str]) -> dict[str, Any]:
    """A result without names: a value for each objective, or for each that is not `known`, or for the first."""
    plain = _metric("result", result, is_number=True)
    listed = plain if isinstance(plain, list) else [plain]
    for names in objectives, [name for name in objectives if name not in known]:
        if len(names) == len(listed):
            return dict(zip(names, listed, strict=True))
    if len(listed) == 1:
        return dict(zip(objectives, listed, strict=False))
    raise UnusableResult(f"The result has {len(listed)} values for the objectives {show(objectives)}. Return a dict.")


def plain_metrics(result: object, objectives: Collection[str], known: Container[str] = ()) -> dict[str, Any]:
    """A task's result as JSON, in which NaN and infinity are None. `known` names the metrics that a trial has."""
    named = result if isinstance(result, Mapping) else _named(result, objectives, known)
    return {_key(key): _metric(key, value, key in objectives) for key, value in named.items()}


def require_finite(metrics: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in names:
        if name not in metrics:
            raise UnusableResult(
                f"The result lacks {name!r}; it has {show(list(metrics))}. Return it, or set objectives."
            )
        if not isinstance(metrics[name], int | float) or not math.isfinite(metrics[name]):
            detail = "" if metrics[name] is None else f": {show(metrics[name])}"
            raise UnusableResult(f"{name!r} is not a finite number{detail}.")
