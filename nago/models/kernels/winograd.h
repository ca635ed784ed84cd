// Winograd's F(4x4, 3x3) (Lavin and Gray, 2016) for a 3x3 convolution with stride 1 and padding 1: a 4x4 tile of
// results takes 36 products for each pair of channels, not 144.
#pragma once

#include "numbers.h"

namespace {

inline i64 least(i64 a, i64 b) { return a < b ? a : b; }
inline i64 round_up(i64 n, i64 step) { return (n + step - 1) / step * step; }

// The polynomials are evaluated at 0, +-A, +-B and infinity. These points round far less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;
constexpr float N0 = 1 / (AA * BB), NA = 1 / (2 * AA * (AA - BB)), NB = 1 / (2 * BB * (BB - AA));

// Each transform takes IN values along one axis to OUT.
struct Window {  // Six neighbouring pixels.
  static constexpr int IN = 6, OUT = 6;
  static void apply(const Vec* d, Vec* t) {
    Vec even_a = d[4] - BB * d[2], odd_a = d[3] - BB * d[1], even_b = d[4] - AA * d[2], odd_b = d[3] - AA * d[1];
    t[0] = AA * BB * d[0] - (AA + BB) * d[2] + d[4];
    t[1] = even_a + A * odd_a, t[2] = even_a - A * odd_a;
    t[3] = even_b + B * odd_b, t[4] = even_b - B * odd_b;
    t[5] = AA * BB * d[1] - (AA + BB) * d[3] + d[5];
  }
};
struct Filter {
  static constexpr int IN = 3, OUT = 6;
  static void apply(const Vec* g, Vec* t) {
    Vec even_a = NA * (g[0] + AA * g[2]), even_b = NB * (g[0] + BB * g[2]);
    t[0] = N0 * g[0], t[5] = g[2];
    t[1] = even_a + NA * A * g[1], t[2] = even_a - NA * A * g[1];
    t[3] = even_b + NB * B * g[1], t[4] = even_b - NB * B * g[1];
  }
};
struct Result {  // Six products to four pixels.
  static constexpr int IN = 6, OUT = 4;
  static void apply(const Vec* m, Vec* y) {
    Vec even_a = m[1] + m[2], odd_a = A * (m[1] - m[2]), even_b = m[3] + m[4], odd_b = B * (m[3] - m[4]);
    y[0] = m[0] + even_a + even_b, y[1] = odd_a + odd_b;
    y[2] = AA * even_a + BB * even_b, y[3] = m[5] + AA * odd_a + BB * odd_b;
  }
};
struct ResultTransposed {
  static constexpr int IN = 4, OUT = 6;
  static void apply(const Vec* y, Vec* m) {
    Vec even_a = y[0] + AA * y[2], odd_a = y[1] + AA * y[3], even_b = y[0] + BB * y[2], odd_b = y[1] + BB * y[3];
    m[0] = y[0], m[5] = y[3];
    m[1] = even_a + A * odd_a, m[2] = even_a - A * odd_a;
    m[3] = even_b + B * odd_b, m[4] = even_b - B * odd_b;
  }
};
struct FilterTransposed {
  static constexpr int IN = 6, OUT = 3;
  static void apply(const Vec* t, Vec* g) {
    Vec even_a = NA * (t[1] + t[2]), even_b = NB * (t[3] + t[4]);
    g[0] = N0 * t[0] + even_a + even_b;
    g[1] = NA * A * (t[1] - t[2]) + NB * B * (t[3] - t[4]);
    g[2] = t[5] + AA * even_a + BB * even_b;
  }
};

// Applies T along both axes of a square: read(row, column) gives its vectors, and write(row, column, v) takes them.
template <class T, class Read, class Write>
inline void transform(Read read, Write write) {
  Vec half[T::OUT][T::IN], in[T::IN], out[T::OUT];
  for (int column = 0; column < T::IN; ++column) {
#pragma GCC unroll 6
    for (int row = 0; row < T::IN; ++row) in[row] = read(row, column);
    T::apply(in, out);
#pragma GCC unroll 6
    for (int row = 0; row < T::OUT; ++row) half[row][column] = out[row];
  }
  for (int row = 0; row < T::OUT; ++row) {
    T::apply(half[row], out);
#pragma GCC unroll 6
    for (int column = 0; column < T::OUT; ++column) write(row, column, out[column]);
  }
}

// `weight_*` are the strides of the filter, from input to output channel. They are negative where it is mirrored.
struct Shape {
  i64 images, height, width, inputs, outputs, is_bf16, threads, weight_input, weight_output, weight_row, weight_column;

  i64 tap(i64 input, i64 output, int k) const {
    return input * weight_input + output * weight_output + k / 3 * weight_row + k % 3 * weight_column;
  }
};

// Those of one input channel, into 36 rows of padded outputs that lie `plane` apart.
inline void transform_filters(const Shape& s, const float* weight, i64 input, float* to, i64 plane) {
  for (i64 o = 0; o < s.outputs; o += LANES) {
    float taps[9][LANES] = {};
    for (int k = 0; k < 9; ++k)
      for (i64 lane = 0, count = least(LANES, s.outputs - o); lane < count; ++lane)
        taps[k][lane] = weight[s.tap(input, o + lane, k)];
    transform<Filter>([&](int row, int column) { return at(taps[row * 3 + column]); },
                      [&](int row, int column, Vec v) { at(to + (row * 6 + column) * plane + o) = v; });
  }
}

}  // namespace
