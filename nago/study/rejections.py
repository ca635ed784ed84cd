"""Why a study's proposals were turned away before training."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nago.trial import Trial

_NUMBER = re.compile(r"(?<![\w.])\d[\d,.]*(e[-+]?\d+)?")


def by_reason(rejections: Iterable[Trial]) -> list[dict[str, Any]]:
    """For each kind of reason, the commonest first: its `count`, and the `last` one in full.

    Reasons of one kind differ only in their numbers.
    """
    kinds: dict[str, list[str]] = defaultdict(list)
    for proposal in rejections:
        reason = proposal.error or "no reason was stored"
        kinds[_NUMBER.sub("", reason)].append(reason)
    return [{"count": len(found), "last": found[-1]} for found in sorted(kinds.values(), key=len, reverse=True)]
