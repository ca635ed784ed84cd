"""The four steps of pytorch.py as Triton kernels. `triton_steps.py` launches them.

A map is `rows` pixels of 8 x `groups` channels, and a program works on tiles of ROWS x COLUMNS. All sizes are arguments
that Triton must not specialise, so each kernel is built once for each type of number. Arithmetic is in float32.

A sum over a whole map takes one launch: each program stores its part, and the last one to finish adds them up in a
fixed order. So results repeat exactly.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

ROWS = tl.constexpr(64)
COLUMNS = tl.constexpr(32)
SLOTS = tl.constexpr(8)
"""The length of a mix's table of inputs, of which the first `count` are read."""
RELU = tl.constexpr(1)
SILU = tl.constexpr(2)
_SIZES = ("rows", "span", "pixels", "groups", "width", "count", "images", "activation", "learns")
_kernel = triton.jit(do_not_specialize=(*_SIZES, "weights"))  # A merge's weights lie at any address.


@triton.jit
def _channels() -> tl.tensor:
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _tile(first: tl.tensor, end: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """The offsets of this program's channels in ROWS rows from `first`, and which of them exist."""
    row = first + tl.arange(0, ROWS)
    channel = _channels()
    offsets = row.to(tl.int64)[:, None] * groups * 8 + channel[None, :]
    return offsets, (row < end)[:, None] & (channel < groups * 8)[None, :]


@triton.jit
def _read(pointer: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer + offsets, inside, other=0.0).to(tl.float32)


@triton.jit
def _row(table: tl.tensor, index: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """This program's channels of one row of a table that has a column for each channel."""
    channel = _channels()
    return _read(table, index * groups * 8 + channel, channel < groups * 8)


@triton.jit
def _store_row(table: tl.tensor, index: tl.tensor, groups: tl.tensor, values: tl.tensor) -> None:
    channel = _channels()
    tl.store(table + index * groups * 8 + channel, values, channel < groups * 8)


@triton.jit
def _is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether all other `programs` have stored their parts. The counter ends at zero again."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.debug_barrier()
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def _joined(parts: tl.tensor, which: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The sum over all programs' rows in half `which` of `parts`. It reads past the cache that may be stale."""
    programs = tl.num_programs(0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(which * programs, (which + 1) * programs, ROWS):
        offsets, inside = _tile(first, (which + 1) * programs, groups)
        total += tl.load(parts + offsets, inside, other=0.0, cache_modifier=".cg")
    return tl.sum(total, 0)


@triton.jit
def _store_sums(
    a: tl.tensor,
    b: tl.tensor,
    centre: tl.tensor,
    is_centred: tl.constexpr,
    parts: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    groups: tl.tensor,
) -> None:
    """Over this program's `span` rows: the sums of a and of a * (b - centre). With `is_centred`, a is b - centre."""
    start = tl.program_id(0) * span
    end = tl.minimum(start + span, rows)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, ROWS):
        offsets, inside = _tile(first, end, groups)
        centred = tl.where(inside, _read(b, offsets, inside) - centre[None, :], 0.0)
        factor = centred if is_centred else _read(a, offsets, inside)
        sums += factor
        products += factor * centred
    _store_row(parts, tl.program_id(0), groups, tl.sum(sums, 0))
    _store_row(parts, tl.num_programs(0) + tl.program_id(0), groups, tl.sum(products, 0))


@_kernel
def normalize(
    z: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    affine: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
) -> None:
    """The channels from `width` on are padding, and their scale and shift are zero."""
    centre = _row(z, rows.to(tl.int64) // 3, groups)  # Around any one pixel, the squares do not cancel.
    _store_sums(z, z, centre, True, parts, rows, span, groups)
    if _is_last(counters + tl.program_id(1), tl.num_programs(0)):
        channel = _channels()
        real = channel < width
        total = rows.to(tl.float32)
        rest = _joined(parts, 0, groups) / total
        variance = tl.maximum(_joined(parts, 1, groups) / total - rest * rest, 0.0)
        mean = centre + rest
        inverse = 1.0 / tl.sqrt(variance + eps)
        scale = _read(gamma, channel, real) * inverse
        _store_row(affine, 0, groups, scale)
        _store_row(affine, 1, groups, _read(beta, channel, real) - mean * scale)
        _store_row(affine, 2, groups, mean)
        _store_row(affine, 3, groups, inverse)
        old_mean = _read(running_mean, channel, real)
        old_variance = _read(running_var, channel, real)
        tl.debug_barrier()  # Several threads may hold one channel, and all must have read it.
        unbiased = variance * total / (total - 1.0)
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), real)
        tl.store(running_var + channel, old_variance + momentum * (unbiased - old_variance), real)
        if tl.program_id(1) == 0:
            tl.atomic_add(batches, 1)


@_kernel
def normalize_sums(
    grad: tl.tensor,
    z: tl.tensor,
    affine: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    groups: tl.tensor,
) -> None:
    """The rows of `sums` become the gradients of gamma and beta."""
    _store_sums(grad, z, _row(affine, 2, groups), False, parts, rows, span, groups)
    if _is_last(counters + tl.program_id(1), tl.num_programs(0)):
        _store_row(sums, 0, groups, _joined(parts, 1, groups) * _row(affine, 3, groups))
        _store_row(sums, 1, groups, _joined(parts, 0, groups))


@_kernel
def normalize_backward(
    grad: tl.tensor,
    z: tl.tensor,
    affine: tl.tensor,
    sums: tl.tensor,
    d_z: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
) -> None:
    offsets, inside = _tile(tl.program_id(0) * ROWS, rows, groups)
    total = rows.to(tl.float32)
    slope = _row(affine, 3, groups) * _row(sums, 0, groups) / total
    centred = _read(z, offsets, inside) - _row(affine, 2, groups)[None, :]
    rest = _read(grad, offsets, inside) - slope[None, :] * centred - (_row(sums, 1, groups) / total)[None, :]
    tl.store(d_z + offsets, _row(affine, 0, groups)[None, :] * rest, inside)


@triton.jit
def _image_tile(pixels: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """As `_tile`, within one image, and that image's index."""
    tiles = tl.cdiv(pixels, ROWS)
    image = tl.program_id(0) // tiles
    offsets, inside = _tile(image * pixels + tl.program_id(0) % tiles * ROWS, (image + 1) * pixels, groups)
    return offsets, inside, image


@triton.jit
def _weight(weights: tl.tensor, slot: tl.tensor, images: tl.tensor, image: tl.tensor) -> tl.tensor:
    """`weights` has `images` columns: none at all, one for all images, or one for each."""
    return tl.load(weights + slot * images + tl.where(images > 1, image, 0), images > 0, other=1.0)


@triton.jit
def _term(x: tl.tensor, affine: tl.tensor, offsets: tl.tensor, inside: tl.tensor, groups: tl.tensor) -> tl.tensor:
    return _read(x, offsets, inside) * _row(affine, 0, groups)[None, :] + _row(affine, 1, groups)[None, :]


@triton.jit
def _weighted_sum(
    xs: tl.tuple,
    affines: tl.tuple,
    weights: tl.tensor,
    count: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
) -> tl.tensor:
    offsets, inside, image = _image_tile(pixels, groups)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(SLOTS):
        if slot < count:
            total += _weight(weights, slot, images, image) * _term(xs[slot], affines[slot], offsets, inside, groups)
    return total


@_kernel
def mix(
    xs: tl.tuple,
    affines: tl.tuple,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    activation: tl.tensor,
) -> None:
    offsets, inside, _ = _image_tile(pixels, groups)
    total = _weighted_sum(xs, affines, weights, count, images, pixels, groups)
    if activation == RELU:
        total = tl.where(total < 0.0, 0.0, total)  # A NaN passes, as it does in torch.relu.
    if activation == SILU:
        total = total / (1.0 + tl.exp(tl.minimum(-total, 80.0)))
    tl.store(out + offsets, total, inside)


@triton.jit
def _store_totals(
    parts: tl.tensor, totals: tl.tensor, count: tl.tensor, length: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """The sum of each of the `count` rows of `parts`, read in tiles of DOWN x ACROSS."""
    for first in range(0, count, DOWN):
        row = first + tl.arange(0, DOWN)
        total = tl.zeros((DOWN, ACROSS), tl.float32)
        for left in range(0, length, ACROSS):
            column = left + tl.arange(0, ACROSS)
            inside = (row < count)[:, None] & (column < length)[None, :]
            total += tl.load(parts + row[:, None] * length + column[None, :], inside, other=0.0, cache_modifier=".cg")
        tl.store(totals + row, tl.sum(total, 1), row < count)


@_kernel
def mix_backward(
    grad: tl.tensor,
    rectified: tl.tensor,
    xs: tl.tuple,
    affines: tl.tuple,
    weights: tl.tensor,
    d_xs: tl.tuple,
    d_weights: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    activation: tl.tensor,
    learns: tl.tensor,
) -> None:
    """`d_weights` and `parts` are written only if `learns`."""
    offsets, inside, image = _image_tile(pixels, groups)
    g = _read(grad, offsets, inside)
    if activation == RELU:
        g = tl.where(_read(rectified, offsets, inside) <= 0.0, 0.0, g)
    if activation == SILU:
        total = _weighted_sum(xs, affines, weights, count, images, pixels, groups)
        gate = 1.0 / (1.0 + tl.exp(tl.minimum(-total, 80.0)))
        g = g * gate * (1.0 + total * (1.0 - gate))
    programs = tl.num_programs(0) * tl.num_programs(1)
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    for slot in tl.static_range(SLOTS):
        if slot < count:
            tl.store(d_xs[slot] + offsets, _weight(weights, slot, images, image) * g, inside)
            if learns != 0:
                products = g * _term(xs[slot], affines[slot], offsets, inside, groups)
                tl.store(parts + slot * programs + program, tl.sum(tl.sum(products, 1), 0))
    if learns != 0:  # noqa: SIM102  Triton's `and` evaluates both sides.
        if _is_last(counters, programs):
            if images > 1:
                _store_totals(parts, d_weights, count * images, programs // images, 32, 32)
            else:
                _store_totals(parts, d_weights, count, programs, 4, 256)
