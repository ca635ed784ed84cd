// Winograd's convolution of channels-last float32 maps with few channels, on AVX2.
//
// Vectors along 11 or 19 channels would be a quarter empty. Here they run across eight images, and are always full.
#ifdef __AVX2__
#include <immintrin.h>
#include <omp.h>

#include <type_traits>

#undef NAGO_LANES
#define NAGO_LANES 8
#include "winograd.h"

namespace {

constexpr i64 BLOCK = 4;  // The tiles that are multiplied together.
constexpr i64 QUAD = 4;

inline void swap_axes(Vec* v) {  // Of the 4x4 numbers in each half of four vectors.
  const __m256 a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpackhi_ps(v[0], v[1]);
  const __m256 c = _mm256_unpacklo_ps(v[2], v[3]), d = _mm256_unpackhi_ps(v[2], v[3]);
  v[0] = _mm256_shuffle_ps(a, c, 0x44), v[1] = _mm256_shuffle_ps(a, c, 0xEE);
  v[2] = _mm256_shuffle_ps(b, d, 0x44), v[3] = _mm256_shuffle_ps(b, d, 0xEE);
}

// `count` numbers, at least QUAD, of eight images that lie `image` apart, to as many vectors that lie 6 apart.
inline void interleave(const float* from, i64 image, i64 count, Vec* to) {
  for (i64 next = 0; next < count; next += QUAD) {
    const i64 j = least(next, count - QUAD);
    Vec v[QUAD];
    for (int i = 0; i < QUAD; ++i) v[i] = _mm256_loadu2_m128(from + (i + QUAD) * image + j, from + i * image + j);
    swap_axes(v);
    for (int i = 0; i < QUAD; ++i) to[(j + i) * 6] = v[i];
  }
}

// The reverse, from vectors that lie 4 apart.
inline void deinterleave(const Vec* from, i64 image, i64 count, float* to) {
  for (i64 next = 0; next < count; next += QUAD) {
    const i64 j = least(next, count - QUAD);
    Vec v[QUAD] = {from[4 * j], from[4 * j + 4], from[4 * j + 8], from[4 * j + 12]};
    swap_axes(v);
    for (int i = 0; i < QUAD; ++i) _mm256_storeu2_m128(to + (i + QUAD) * image + j, to + i * image + j, v[i]);
  }
}

// The sizes of the parts of the scratch space: `filters` in floats, and the others in vectors.
struct Plan {
  i64 across, down, tiles, blocks, threads, quads, in_tile, out_tile, filters, line, sums, own;

  Plan(const Shape& s, bool backward) : across((s.width + 3) / 4), down((s.height + 3) / 4) {
    tiles = s.images / LANES * down * across;
    blocks = (tiles + BLOCK - 1) / BLOCK, threads = least(s.threads, blocks);
    quads = round_up(s.outputs, QUAD) / QUAD;
    in_tile = 36 * round_up(s.inputs, 2) + 2, out_tile = 36 * QUAD * quads + 2;
    filters = 36 * s.inputs * round_up(s.outputs, 2 * LANES);
    line = (4 * BLOCK + 2) * (s.inputs > s.outputs ? s.inputs : s.outputs);
    sums = backward ? 36 * s.inputs * quads : 0;
    own = round_up(BLOCK * (in_tile + out_tile) + 6 * line + sums, 2);
  }

  // Calls visit(first image, top, left, first place in the block, count) for each run of a block's tiles along a row.
  template <class Visit>
  void runs(i64 block, Visit visit) const {
    for (i64 tile = block * BLOCK, end = least(tile + BLOCK, tiles), count; tile < end; tile += count) {
      count = least(end - tile, across - tile % across);
      visit(tile / (across * down) * LANES, tile / across % down * 4, tile % across * 4, tile % BLOCK, count);
    }
  }
};

// Transforms the squares of T::IN pixels about a block's tiles into (BLOCK, channels, 36), `stride` apart.
// `lines` holds the pixels meanwhile, as (columns, channels, 6 rows).
template <class T>
void gather(const Shape& s, const Plan& p, i64 block, const float* map, i64 C, Vec* lines, Vec* to, i64 stride) {
  const i64 margin = (T::IN - 4) / 2, image = s.height * s.width * C;
  p.runs(block, [&](i64 first, i64 top, i64 left, i64 place, i64 count) {
    const i64 start = left - margin, stop = left + 4 * count + margin;
    const i64 begin = start < 0 ? 0 : start, end = least(stop, s.width);
    for (i64 row = 0, y = top - margin; row < T::IN; ++row, ++y) {
      Vec* own = lines + row;
      const i64 before = (begin - start) * C, inside = 0 <= y && y < s.height ? (end - begin) * C : 0;
      for (i64 j = 0; j < before; ++j) own[6 * j] = Vec{};
      if (inside) interleave(map + first * image + (y * s.width + begin) * C, image, inside, own + 6 * before);
      for (i64 j = before + inside; j < (stop - start) * C; ++j) own[6 * j] = Vec{};
    }
    for (i64 t = 0; t < count; ++t)
      for (i64 c = 0; c < C; ++c) {
        const Vec* pixels = lines + 6 * (4 * t * C + c);
        Vec* tile = to + (place + t) * stride + 36 * c;
        transform<T>([&](int row, int column) { return pixels[6 * column * C + row]; },
                     [&](int row, int column, Vec v) { tile[row * 6 + column] = v; });
      }
  });
  for (i64 j = (p.tiles - block * BLOCK) * stride; j < BLOCK * stride; ++j) to[j] = Vec{};
}

void scatter(const Shape& s, const Plan& p, i64 block, const Vec* from, Vec* lines, float* map) {
  const i64 C = s.outputs, image = s.height * s.width * C;
  p.runs(block, [&](i64 first, i64 top, i64 left, i64 place, i64 count) {
    for (i64 t = 0; t < count; ++t)
      for (i64 c = 0; c < C; ++c) {
        const Vec* tile = from + (place + t) * p.out_tile + 36 * c;
        Vec* pixels = lines + 4 * (4 * t * C + c);
        transform<Result>([&](int row, int column) { return tile[row * 6 + column]; },
                          [&](int row, int column, Vec v) { pixels[4 * column * C + row] = v; });
      }
    for (i64 row = 0; row < least(4, s.height - top); ++row)
      deinterleave(lines + row, image, least(4 * count, s.width - left) * C,
                   map + first * image + ((top + row) * s.width + left) * C);
  });
}

// Calls visit(std::integral_constant of 3 or less, first) to cover `count` channels, and never leaves a last one alone.
template <class Visit>
inline void in_threes(i64 count, Visit visit) {
  i64 first = 0;
  for (; count - first > 4 || count - first == 3; first += 3) visit(std::integral_constant<int, 3>{}, first);
  for (; first < count; first += 2) visit(std::integral_constant<int, 2>{}, first);
}

// At one of the 36 points: `filter` is (inputs, `row`).
__attribute__((noinline)) void multiply(const Shape& s, const Plan& p, const Vec* windows, const float* filter, i64 row,
                                        Vec* products) {
  const i64 inputs = s.inputs, in_tile = p.in_tile, out_tile = p.out_tile;
  in_threes(s.outputs, [&](auto three, i64 first) {
    constexpr int count = three;
    Vec sums[4 * count] = {};
    const float* w = filter + first;
    for (i64 i = 0; i < inputs; ++i, w += row)
#pragma GCC unroll 12
      for (int n = 0; n < 4 * count; ++n) sums[n] += w[n % count] * windows[n / count * in_tile + 36 * i];
#pragma GCC unroll 12
    for (int n = 0; n < 4 * count; ++n) products[n / count * out_tile + 36 * (first + n % count)] = sums[n];
  });
}

// Adds to `totals`, (inputs, quads), whose two halves each have the sums of four images for four outputs.
__attribute__((noinline)) void correlate(const Shape& s, const Plan& p, const Vec* windows, const Vec* factors,
                                         Vec* totals) {
  const i64 quads = p.quads, in_tile = p.in_tile, out_tile = p.out_tile;
  in_threes(s.inputs, [&](auto three, i64 first) {
    constexpr int count = three;
    for (i64 quad = 0; quad < quads; ++quad) {
      Vec sums[QUAD * count] = {};
      const Vec *a = windows + 36 * first, *b = factors + 36 * QUAD * quad;
#pragma GCC unroll 1
      for (i64 t = 0; t < BLOCK; ++t, a += in_tile, b += out_tile)
#pragma GCC unroll 12
        for (int n = 0; n < QUAD * count; ++n) sums[n % count * QUAD + n / count] += a[n % count * 36] * b[n / count * 36];
#pragma GCC unroll 3
      for (int i = 0; i < count; ++i) {
        const Vec* v = sums + QUAD * i;
        const __m256 x = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
        const __m256 y = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
        totals[(first + i) * quads + quad] += _mm256_shuffle_ps(x, y, 0x44) + _mm256_shuffle_ps(x, y, 0xEE);
      }
    }
  });
}

}  // namespace

// As in winograd.cpp. The images must be a multiple of eight, with at least QUAD channels on both sides.
extern "C" {

i64 nago_narrow_scratch(const Shape* s, int backward) {
  const Plan p(*s, backward);
  return p.filters + p.threads * p.own * LANES;
}

void nago_narrow(const Shape* shape, const float* x, const float* weight, float* y, const float* other, float* d_weight,
                 float* scratch) {
  const Shape& s = *shape;
  const Plan p(s, other);
  const i64 row = round_up(s.outputs, LANES), plane = s.inputs * row, sums_plane = s.inputs * p.quads;
  Vec* const spaces = reinterpret_cast<Vec*>(scratch + p.filters);
#pragma omp parallel num_threads(p.threads)
  {
    const i64 team = omp_get_num_threads(), thread = omp_get_thread_num();
    Vec *sums = spaces + thread * p.own, *windows = sums + p.sums, *products = windows + BLOCK * p.in_tile;
    Vec* lines = products + BLOCK * p.out_tile;
    std::memset(sums, 0, (lines - sums) * sizeof(Vec));
#pragma omp for schedule(static)
    for (i64 i = 0; i < s.inputs; ++i) transform_filters(s, weight, i, scratch + i * row, plane);

    for (i64 block = p.blocks * thread / team; block < p.blocks * (thread + 1) / team; ++block) {
      gather<Window>(s, p, block, x, s.inputs, lines, windows, p.in_tile);
      if (other) gather<ResultTransposed>(s, p, block, other, s.outputs, lines, products, p.out_tile);
      for (i64 k = 0; k < 36; ++k) {
        if (other) correlate(s, p, windows + k, products + k, sums + k * sums_plane);
        multiply(s, p, windows + k, scratch + k * plane, row, products + k);
      }
      scatter(s, p, block, products, lines, y);
    }

    if (other) {
#pragma omp barrier
#pragma omp for schedule(static)
      for (i64 i = 0; i < s.inputs; ++i)
        for (i64 quad = 0; quad < p.quads; ++quad) {
          Vec taps[9];
          transform<FilterTransposed>(
              [&](int row, int column) {
                Vec sum{};
                const Vec* own = spaces + (row * 6 + column) * sums_plane + i * p.quads + quad;
                for (i64 t = 0; t < team; ++t) sum += own[t * p.own];
                return sum;
              },
              [&](int row, int column, Vec v) { taps[row * 3 + column] = v; });
          for (int k = 0; k < 9; ++k)
            for (i64 lane = 0; lane < least(QUAD, s.outputs - QUAD * quad); ++lane)
              d_weight[s.tap(i, QUAD * quad + lane, k)] = taps[k][lane] + taps[k][QUAD + lane];
        }
    }
  }
}
}
#endif
