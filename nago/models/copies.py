"""Run a user's module on a copy, so that measuring or exporting it leaves it as it was."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from nago import values
from nago.errors import ConfigError, message_of, show


def input_shape(model: object, shape: Sequence[int] | None) -> tuple[int, ...]:
    """The shape of one input: `shape`, or else the module's `input_shape`."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Expected an Architecture or an nn.Module, but got {show(model)}. See Architecture.load.")
    given = getattr(model, "input_shape", None) if shape is None else shape
    if given is None:
        raise ConfigError(
            f"The {type(model).__name__} has no input_shape. Give shape=(channels, height, width), such as (3, 32, 32)."
        )
    return tuple(values.integer("Each of shape", size, 1) for size in values.items(given, ",x"))


@contextlib.contextmanager
def working_copy(model: nn.Module, shape: Sequence[int], purpose: str) -> Iterator[nn.Module]:
    """A copy of `model` in float32 and evaluation mode on the CPU. Torch's random state is put back afterwards.

    An error in the block becomes a ConfigError which says that the model cannot be `purpose`, such as "exported".
    """
    # Pruning and weight_norm leave computed weights on a module, which deepcopy refuses.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            yield copy.deepcopy(model, computed).cpu().float().eval()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The {type(model).__name__} cannot be {purpose} on inputs of shape {tuple(shape)}. "
            f"{type(error).__name__}: {message_of(error)[:500]}"
        ) from error
