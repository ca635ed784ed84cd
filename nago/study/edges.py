"""Point out a winner at the edge of a range, beyond which a better config may lie."""

import math
from collections.abc import Mapping

from nago import values
from nago.search_spaces.base import OpenRange
from nago.trial import Config

NEAR = 0.03
"""The share of a range of real numbers that counts as its edge."""


def edges(ranges: Mapping[str, OpenRange], config: Config) -> list[str]:
    found = []
    for key, (span, least, most) in ranges.items():
        if key not in config or span.high - span.low <= (1 if span.integer else 0):  # Of two values, each is an edge.
            continue
        value, low, high = (math.log(x) if span.log else x for x in (config[key], span.low, span.high))
        near = 0 if span.integer else NEAR * (high - low)
        is_low = value <= low + near and span.low > least
        if is_low or (value >= high - near and span.high < most):
            found.append(
                f"The winner's {key} of {values.text(config[key])} is at the {'low' if is_low else 'high'} end of its "
                f"range {span}. A search with a wider range may do better."
            )
    return found
