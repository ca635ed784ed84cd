"""Choose the size of the networks and of the trials from the time there is."""

from collections.abc import Mapping
from dataclasses import dataclass

from nago.architecture.nodes import MAX_PARAMS
from nago.data import DataInfo
from nago.data.dataset import search_sizes
from nago.study.contenders import Contender

FINAL_SHARE = 0.35
"""Of the time, unless the user gives the final training's length."""
CONFIRMING_SHARE = 0.25
"""Of the time that the final training leaves."""
WANTED_EPOCHS, MOST_EPOCHS = 40, 600
"""Networks grow beyond the baseline only once their final training has the first number of epochs."""
_WANTED_IMAGES, _MOST_TRIAL_IMAGES = 200_000, 30_000
"""On a small data set, epochs have few steps. The final training and the trials then get more of them."""
_FULL_TRIALS, _FEWEST_IN_TURN = 24, 8
_FEWEST_TRIAL_EPOCHS, _USUAL_TRIAL_EPOCHS, _MOST_TRIAL_EPOCHS = 4, 12, 30
_USUAL_IMAGES, _FEWEST_IMAGES, _FEWEST_A_CLASS = 4_000, 500, 10
_SLOWEST_GAIN, _MOST_GROWTH, _SMALL_GROWTH = 0.25, 100, 4
_PARAMS_ROOM = 4


@dataclass(frozen=True)
class Plan:
    """The settings of the search, and the seconds to leave for the final training and for confirming."""

    space: str
    max_params: int
    limits: dict[str, float]
    train_size: int
    budgets: list[int]
    final_seconds: float
    confirming_seconds: float


def plan(
    baseline: Contender,
    info: DataInfo,
    seconds: float,
    workers: int,
    limits: Mapping[str, float],
    epochs: int | None,
) -> Plan | None:
    """None if `seconds` are too few for a search."""
    epoch_seconds = info.train_images * baseline.image_seconds
    wanted = max(epochs or 0, WANTED_EPOCHS, min(MOST_EPOCHS, _WANTED_IMAGES // info.train_images))
    growth = min(_MOST_GROWTH, max(1.0, FINAL_SHARE * seconds / (wanted * epoch_seconds)))
    flops = min(growth * baseline.flops, limits.get("flops", float("inf")))
    slowdown = max(_SLOWEST_GAIN, flops / baseline.flops)  # A narrow network is not as quick as its FLOPs suggest.
    final = (epochs or MOST_EPOCHS) * epoch_seconds * slowdown
    final = final if epochs else min(final, FINAL_SHARE * seconds)

    spare = seconds - final
    available, _ = search_sizes(info.train_images, None, None, info.val_images)
    fewest = min(available // 2, max(_FEWEST_IMAGES, _FEWEST_A_CLASS * info.classes))
    spare_images = spare / (baseline.image_seconds * slowdown)
    # Where time is short, there are fewer trials, and not trials too small to tell anything.
    in_turn = max(_FEWEST_IN_TURN, min(_FULL_TRIALS / workers, spare_images // (fewest * _FEWEST_TRIAL_EPOCHS)))
    trial_images = int(spare_images / in_turn)
    budget = min(_USUAL_TRIAL_EPOCHS, max(_FEWEST_TRIAL_EPOCHS, trial_images // min(available, _USUAL_IMAGES)))
    most = max(_MOST_TRIAL_EPOCHS, _MOST_TRIAL_IMAGES // available)
    budget = min(epochs or MOST_EPOCHS, max(budget, min(most, trial_images // available)))
    train_size = min(available, trial_images // budget)
    if train_size < fewest:
        return None
    return Plan(
        space="hnag-plus-small" if slowdown < _SMALL_GROWTH else "hnag-plus",
        max_params=int(min(MAX_PARAMS, _PARAMS_ROOM * growth * baseline.params)),
        limits={**limits, "flops": flops},
        train_size=train_size,
        budgets=sorted({-(-budget // 3), budget}),
        final_seconds=final,
        confirming_seconds=CONFIRMING_SHARE * spare,
    )
