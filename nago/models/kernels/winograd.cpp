// Winograd's convolution of channels-last maps.
// Maps are float32 or bfloat16. The filter and all arithmetic are float32, since the transforms magnify rounding.
//
// Vectors run along the channels. A pixel's last vector reads on into the next pixel; those lanes are never used.
#include <omp.h>

#include "winograd.h"

namespace {

constexpr i64 ROWS = LANES / 2;  // ROWS x 3 vectors of sums fill the registers.

template <class Number>
inline void put(Number* to, const float* from, i64 count) {
  each(count, [=](auto lanes, i64 i) { write(to + i, read(lanes, from + i)); });
}

// c = a b, or c += a b. The elements of `a` lie `a_row` and `a_step` apart, and the rows of b and c as given.
struct Product {
  i64 rows, depth, columns, a_row, a_step, b_row, c_row;
  bool add;

  template <int VECTORS>
  __attribute__((noinline)) void strip(const float* a, const float* b, float* c) const {
    const i64 a_row = this->a_row, a_step = this->a_step, b_row = this->b_row, c_row = this->c_row;
    for (i64 row = 0; row < rows; row += ROWS, a += ROWS * a_row, c += ROWS * c_row) {
      Vec sums[ROWS * VECTORS];
#pragma GCC unroll 24
      for (int i = 0; i < ROWS * VECTORS; ++i) sums[i] = add ? at(c + i / VECTORS * c_row + i % VECTORS * LANES) : Vec{};
      const float *x = a, *y = b;
      for (i64 k = depth; k; --k, x += a_step, y += b_row)
#pragma GCC unroll 24
        for (int i = 0; i < ROWS * VECTORS; ++i) sums[i] += x[i / VECTORS * a_row] * at(y + i % VECTORS * LANES);
#pragma GCC unroll 24
      for (int i = 0; i < ROWS * VECTORS; ++i) at(c + i / VECTORS * c_row + i % VECTORS * LANES) = sums[i];
    }
  }

  void operator()(const float* a, const float* b, float* c) const {
    for (i64 left = columns / LANES, taken; left; left -= taken, b += taken * LANES, c += taken * LANES) {
      taken = left == 4 ? 2 : least(left, 3);
      taken == 3 ? strip<3>(a, b, c) : taken == 2 ? strip<2>(a, b, c) : strip<1>(a, b, c);
    }
  }
};

// The sizes, in floats, of the parts of the scratch space. The extra lanes keep strides off the caches' own.
struct Plan {
  i64 across, down, tiles, block, blocks, threads, in, out, in_tile, out_tile, plane, line, shared, own;

  Plan(const Shape& s, bool backward) : across((s.width + 3) / 4), down((s.height + 3) / 4) {
    tiles = s.images * down * across;
    in = round_up(s.inputs, LANES), out = round_up(s.outputs, LANES);
    // A block of tiles should stay in the cache, unless the filter, which each block reads anew, is larger still.
    block = least(in * out >= 64 * 64 ? 32 : 16, round_up((tiles + s.threads - 1) / s.threads, ROWS));
    blocks = (tiles + block - 1) / block, threads = least(s.threads, blocks);
    in_tile = 36 * in + 16, out_tile = 36 * out + 16, plane = in * out + 16, line = round_up(4 * out + LANES, 16);
    shared = 36 * plane + round_up(3 * (in + out), 16);
    own = block * (in_tile + out_tile) + 4 * line + (backward ? 36 * plane : 0);
  }
};

// A map that can be read beyond its edges, where it is zero, and by whole vectors up to its very end.
template <class Number>
struct Map {
  const Shape& s;
  const Number *data, *zeros, *tail;
  i64 channels, tail_start;

  // `space` takes one padded pixel of zeros, and a copy of the end of the map.
  Map(const Shape& s, const Number* data, i64 channels, void* space) : s(s), data(data), channels(channels) {
    i64 padded = round_up(channels, LANES), size = s.images * s.height * s.width * channels;
    Number* start = static_cast<Number*>(std::memset(space, 0, 3 * padded * sizeof(Number)));
    tail_start = size - least(size, padded), zeros = start, tail = start + padded;
    std::memcpy(start + padded, data + tail_start, (size - tail_start) * sizeof(Number));
  }

  // Transforms the square of T::IN pixels about a tile into (36, padded channels).
  template <class T>
  void gather(const Plan& p, i64 tile, float* to) const {
    const i64 margin = (T::IN - 4) / 2, padded = round_up(channels, LANES), image = tile / (p.across * p.down);
    const i64 top = tile / p.across % p.down * 4 - margin, left = tile % p.across * 4 - margin;
    const Number* pixels[T::IN][T::IN];
    for (i64 row = 0, y = top; row < T::IN; ++row, ++y) {
      i64 offset = ((image * s.height + y) * s.width + left) * channels;
      for (i64 column = 0, x = left; column < T::IN; ++column, ++x, offset += channels) {
        bool inside = 0 <= y && y < s.height && 0 <= x && x < s.width;
        pixels[row][column] = !inside ? zeros : offset < tail_start ? data + offset : tail + (offset - tail_start);
      }
    }
    for (i64 c = 0; c < padded; c += LANES)
      transform<T>([&](int row, int column) { return at(pixels[row][column] + c); },
                   [&](int row, int column, Vec v) { at(to + (row * 6 + column) * padded + c) = v; });
  }
};

// The lines are filled from the last vector down, so that the spare lanes of one pixel give way to the next pixel.
template <class Number>
void scatter(const Shape& s, const Plan& p, i64 tile, const float* from, float* lines, Number* y) {
  const i64 out = p.out, line = p.line, outputs = s.outputs;
  for (i64 c = out - LANES; c >= 0; c -= LANES)
    transform<Result>([&](int row, int column) { return at(from + (row * 6 + column) * out + c); },
                      [&](int row, int column, Vec v) { at(lines + row * line + column * outputs + c) = v; });
  const i64 image = tile / (p.across * p.down), top = tile / p.across % p.down * 4, left = tile % p.across * 4;
  for (i64 row = 0; row < least(4, s.height - top); ++row)
    put(y + ((image * s.height + top + row) * s.width + left) * outputs, lines + row * line,
        least(4, s.width - left) * outputs);
}

// y = x convolved with `weight`. With `other`, a map like y, `d_weight` gets the gradient of sum(other * y).
template <class Number>
void convolve(const Shape& s, const Number* x, const float* weight, Number* y, const Number* other, float* d_weight,
              float* scratch) {
  const Plan p(s, other);
  float *filters = scratch, *spaces = scratch + 36 * p.plane;
  const Map<Number> input(s, x, s.inputs, spaces), factor(s, other ? other : y, other ? s.outputs : 0, spaces + 3 * p.in);
#pragma omp parallel num_threads(p.threads)
  {
    const i64 team = omp_get_num_threads(), sums_at = p.own - 36 * p.plane;
    float* windows = scratch + p.shared + omp_get_thread_num() * p.own;
    float *products = windows + p.block * p.in_tile, *lines = products + p.block * p.out_tile;
#pragma omp for schedule(static)
    for (i64 i = 0; i < s.inputs; ++i) transform_filters(s, weight, i, filters + i * p.out, p.plane);

    // The team is no larger than the number of blocks, so every thread has a first one.
    const i64 first = p.blocks * omp_get_thread_num() / team, last = p.blocks * (omp_get_thread_num() + 1) / team;
    for (i64 block = first; block < last; ++block) {
      const i64 start = block * p.block, count = least(p.block, p.tiles - start);
      for (i64 t = 0; t < count; ++t) input.template gather<Window>(p, start + t, windows + t * p.in_tile);
      std::memset(windows + count * p.in_tile, 0, (round_up(count, ROWS) - count) * p.in_tile * sizeof(float));
      const Product forward{count, s.inputs, p.out, p.in_tile, 1, p.out, p.out_tile, false};
      for (int k = 0; k < 36; ++k) forward(windows + k * p.in, filters + k * p.plane, products + k * p.out);
      for (i64 t = 0; t < count; ++t) scatter(s, p, start + t, products + t * p.out_tile, lines, y);
      if (!other) continue;
      for (i64 t = 0; t < count; ++t) factor.template gather<ResultTransposed>(p, start + t, products + t * p.out_tile);
      const Product outer{s.inputs, count, p.out, 1, p.in_tile, p.out_tile, p.out, block > first};
      for (int k = 0; k < 36; ++k) outer(windows + k * p.in, products + k * p.out, windows + sums_at + k * p.plane);
    }

    if (other) {
#pragma omp barrier
#pragma omp for schedule(static)
      for (i64 i = 0; i < s.inputs; ++i)
        for (i64 o = 0; o < p.out; o += LANES) {
          const float* sums = scratch + p.shared + sums_at + i * p.out + o;
          float taps[9][LANES];
          transform<FilterTransposed>(
              [&](int row, int column) {
                Vec sum{};
                for (i64 thread = 0; thread < team; ++thread) sum += at(sums + thread * p.own + (row * 6 + column) * p.plane);
                return sum;
              },
              [&](int row, int column, Vec v) { at(taps[row * 3 + column]) = v; });
          for (int k = 0; k < 9; ++k)
            for (i64 lane = 0, count = least(LANES, s.outputs - o); lane < count; ++lane)
              d_weight[s.tap(i, o + lane, k)] = taps[k][lane];
        }
    }
  }
}

}  // namespace

extern "C" {

// The floats of scratch space that nago_convolve needs.
i64 nago_convolve_scratch(const Shape* s, int backward) {
  const Plan p(*s, backward);
  return p.shared + p.threads * p.own;
}

// The backward pass is the same call: x is the gradient, the filter is mirrored, and `other` is the layer's input.
void nago_convolve(const Shape* s, const void* x, const float* weight, void* y, const void* other, float* d_weight,
                   float* scratch) {
  if (s->is_bf16) convolve(*s, (const bf16*)x, weight, (bf16*)y, (const bf16*)other, d_weight, scratch);
  else convolve(*s, (const float*)x, weight, (float*)y, (const float*)other, d_weight, scratch);
}
}
