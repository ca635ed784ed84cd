"""Check kernels call by call against their PyTorch form.

A deep network magnifies rounding so much that a whole step may differ entirely between two sound ways to run it. One
call on the same inputs does not.
"""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nago.models.kernels.pytorch import Kernels

TOLERANCE = 0.01
"""As a share of a result's length. Rounding to bfloat16 accounts for at most 0.004."""
_SMALL = 0.01
"""The length below which a BatchNorm's statistics count as zero."""


def _exact(maps: Sequence[Tensor]) -> list[Tensor]:
    return [x.float() for x in maps]


class Compared(Kernels):
    """Gives the results of `kernels`. `wrong` names the steps in which they have differed from PyTorch's."""

    def __init__(self, kernels: Kernels) -> None:
        self.most_terms = kernels.most_terms
        self.wrong: set[str] = set()
        self._kernels = kernels
        self._reference = Kernels()

    def _compare(self, step: str, found: Tensor, expected: Tensor, floor: Tensor | float = 0) -> None:
        """A sum whose terms cancel is judged by the length of those, which is `floor`."""
        expected = expected.to(found.dtype).double()
        if not (found - expected).norm() <= TOLERANCE * (expected.norm() + floor):
            self.wrong.add(step)

    def measure(self, z: Tensor, norm: Any) -> Tensor:
        twin, width = copy.deepcopy(norm), norm.num_features
        expected = self._reference.measure(z[:, :width].float(), twin)
        affine = self._kernels.measure(z, norm)
        for ours, theirs in zip([*affine[:, :width], *norm.buffers()], [*expected, *twin.buffers()], strict=True):
            self._compare("statistics", ours, theirs, _SMALL)
        if affine[:2, width:].any():
            self.wrong.add("padding")
        return affine

    def normalize_backward(self, grad: Tensor, z: Tensor, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self._kernels.normalize_backward(grad, z, affine)
        expected = self._reference.normalize_backward(grad.float(), z.float(), affine)
        length = grad.double().norm()
        for ours, theirs, floor in zip(found, expected, (_SMALL * length, length, length), strict=True):
            self._compare("BatchNorm's gradients", ours, theirs, floor)
        return found

    def mix(
        self, xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None, relu: bool, silu: bool = False
    ) -> Tensor:
        found = self._kernels.mix(xs, affines, weights, relu, silu)
        self._compare("sums", found, self._reference.mix(_exact(xs), affines, weights, relu, silu), _SMALL)
        return found

    def mix_backward(
        self,
        grad: Tensor,
        rectified: Tensor | None,
        xs: Sequence[Tensor],
        affines: Sequence[Tensor],
        weights: Tensor | None,
        silu: bool = False,
    ) -> tuple[list[Tensor], Tensor | None]:
        grads, d_weights = self._kernels.mix_backward(grad, rectified, xs, affines, weights, silu)
        gate = None if rectified is None else rectified.float()
        expected, d_expected = self._reference.mix_backward(grad.float(), gate, _exact(xs), affines, weights, silu)
        for ours, theirs in zip(grads, expected, strict=True):
            self._compare("sums' gradients", ours, theirs)
        if d_weights is not None and d_expected is not None:
            self._compare("gates' gradients", d_weights, d_expected, grad.double().norm())
        return grads, d_weights
