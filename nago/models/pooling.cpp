// The 2x2 max-pool of channels-last maps, and its blurred form, in float32 and bfloat16.
//
// Both start from the maxima of all 2x2 windows of two rows, which is one run over whole rows however few the
// channels are. The plain pool takes every second one, and the blurred pool averages four.
#include <algorithm>
#include <vector>

#include "numbers.h"

namespace {

struct Shape {
  i64 images, channels, height, width, blurred, is_bf16, threads;

  i64 row() const { return width * channels; }
  i64 down() const { return (height - blurred) / 2; }
  i64 across() const { return (width - blurred) / 2; }
  i64 windows() const { return (2 * across() - 1 + blurred) * channels; }  // The numbers in a row of maxima.
};

// As in PyTorch, the first of equal numbers wins, and a NaN beats any number.
inline bool beats(float later, float best) { return (later > best) | (later != later); }
inline float larger(float best, float later) { return beats(later, best) ? later : best; }

template <class T>
void pool(const Shape& s, const T* x, T* y) {
  const i64 C = s.channels, row = s.row(), n = s.windows();
#pragma omp parallel num_threads(s.threads)
  {
    std::vector<float> local(n);
    float* sums = local.data();
#pragma omp for schedule(static)
    for (i64 line = 0; line < s.images * s.down(); ++line) {
      const T* top = x + (line / s.down() * s.height + line % s.down() * 2) * row;
      for (i64 pair = 0; pair <= s.blurred; ++pair, top += row) {
#pragma omp simd
        for (i64 j = 0; j < n; ++j) {
          float best = larger(larger(load(top[j]), load(top[j + C])), larger(load(top[j + row]), load(top[j + row + C])));
          sums[j] = pair ? sums[j] + best : best;
        }
      }
      for (i64 column = 0; column < s.across(); ++column) {
        const float* from = sums + 2 * column * C;
        T* to = y + (line * s.across() + column) * C;
        if (s.blurred) {
#pragma omp simd
          for (i64 c = 0; c < C; ++c) store(to[c], 0.25f * (from[c] + from[c + C]));
        } else {
#pragma omp simd
          for (i64 c = 0; c < C; ++c) store(to[c], from[c]);
        }
      }
    }
  }
}

// Hands the gradient of each window of two rows to its maximum. `shares` takes four rows, one for each corner.
template <class T>
void route(const Shape& s, const T* top, const float* grads, float* shares, i64 stride) {
  const i64 C = s.channels, row = s.row(), n = s.windows();
#pragma omp simd
  for (i64 j = 0; j < n; ++j) {
    const float a = load(top[j]), b = load(top[j + C]), c = load(top[j + row]), d = load(top[j + row + C]), g = grads[j];
    const float lower = beats(larger(c, d), larger(a, b)) ? g : 0.f, upper = beats(larger(c, d), larger(a, b)) ? 0.f : g;
    shares[j] = beats(b, a) ? 0.f : upper;
    shares[stride + j + C] = beats(b, a) ? upper : 0.f;
    shares[2 * stride + j] = beats(d, c) ? 0.f : lower;
    shares[3 * stride + j + C] = beats(d, c) ? lower : 0.f;
  }
}

template <class T>
void pool_backward(const Shape& s, const T* grad, const T* x, T* d_x) {
  const i64 C = s.channels, row = s.row();
  const float share = s.blurred ? 0.25f : 1.f;
#pragma omp parallel num_threads(s.threads)
  {
    std::vector<float> local(6 * row);
    float *grads = local.data(), *carried = grads + row, *shares = carried + row;  // `carried` is from the pair above.
#pragma omp for schedule(static)
    for (i64 image = 0; image < s.images; ++image) {
      std::fill(carried, carried + row, 0.f);
      for (i64 y = 0; y < s.height; ++y) {
        const i64 at = (image * s.height + y) * row;
        if (y / 2 >= s.down() || (y % 2 && !s.blurred)) {  // No window starts in this row.
#pragma omp simd
          for (i64 j = 0; j < row; ++j) store(d_x[at + j], carried[j]), carried[j] = 0;
          continue;
        }
        for (i64 column = 0; y % 2 == 0 && column < 2 * s.across(); column += 2 - s.blurred) {
          const T* from = grad + ((image * s.down() + y / 2) * s.across() + column / 2) * C;
#pragma omp simd
          for (i64 c = 0; c < C; ++c) grads[column * C + c] = share * load(from[c]);
        }
        route(s, x + at, grads, shares, row);
#pragma omp simd
        for (i64 j = 0; j < row; ++j) {
          store(d_x[at + j], carried[j] + shares[j] + shares[row + j]);
          carried[j] = shares[2 * row + j] + shares[3 * row + j];
        }
      }
    }
  }
}

}  // namespace

extern "C" {

void nago_pool(const Shape* s, const void* x, void* y) {
  if (s->is_bf16) pool(*s, (const bf16*)x, (bf16*)y);
  else pool(*s, (const float*)x, (float*)y);
}

void nago_pool_backward(const Shape* s, const void* grad, const void* x, void* d_x) {
  if (s->is_bf16) pool_backward(*s, (const bf16*)grad, (const bf16*)x, (bf16*)d_x);
  else pool_backward(*s, (const float*)grad, (const float*)x, (float*)d_x);
}
}
