// The 2x2 max-pool of channels-last maps, and its blurred form, in float32 and bfloat16.
//
// The 2x2 windows of two rows are mostly taken in one run, which fills the vectors however few the channels are.
#include <algorithm>
#include <vector>

#include "numbers.h"

namespace {

struct Shape {
  i64 images, channels, height, width, blurred, is_bf16, threads;

  i64 row() const { return width * channels; }
  i64 down() const { return height / 2; }
  i64 across() const { return width / 2; }
  i64 windows() const { return (width - 1) * channels; }  // The numbers in a row of maxima.
};

// The maxima along one side that a blurred result averages. The last result of an even side has room for one.
inline i64 blurs(i64 index, i64 side) { return 2 * index + 2 < side ? 2 : 1; }

// As in PyTorch, the first of equal numbers wins, and a NaN beats any number.
template <class V>
inline V pick(V best, V later, V if_best, V if_later) {
  return later == later ? (later > best ? if_later : if_best) : if_later;
}
template <class V>
inline V larger(V best, V later) { return pick(best, later, best, later); }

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
      const auto pair = [=](auto v, i64 j) { return larger(read(v, top + j), read(v, top + j + C)); };
      if (!s.blurred) {
        for (i64 column = 0; column < s.across(); ++column) {
          T* to = y + (line * s.across() + column) * C;
          const i64 left = 2 * column * C;
          each(C, [=](auto v, i64 c) { write(to + c, larger(pair(v, left + c), pair(v, left + row + c))); });
        }
        continue;
      }
      const i64 third = blurs(line % s.down(), s.height) == 2 ? 2 * row : 0;  // One maximum then counts twice.
      each(n, [=](auto v, i64 j) {
        const auto middle = pair(v, j + row);
        write(sums + j, larger(pair(v, j), middle) + larger(middle, pair(v, j + third)));
      });
      for (i64 column = 0; column < s.across(); ++column) {
        const float* from = sums + 2 * column * C, *next = from + (blurs(column, s.width) - 1) * C;
        T* to = y + (line * s.across() + column) * C;
        each(C, [=](auto v, i64 c) { write(to + c, 0.25f * (read(v, from + c) + read(v, next + c))); });
      }
    }
  }
}

// Hands the gradient of each window of two rows to its maximum. `shares` takes four rows, one for each corner.
template <class T>
void route(const Shape& s, const T* top, const float* grads, float* shares) {
  const i64 C = s.channels, row = s.row();
  each(s.windows(), [=](auto zero, i64 j) {
    const auto a = read(zero, top + j), b = read(zero, top + j + C), g = read(zero, grads + j);
    const auto c = read(zero, top + j + row), d = read(zero, top + j + row + C);
    const auto upper = pick(larger(a, b), larger(c, d), g, zero), lower = pick(larger(a, b), larger(c, d), zero, g);
    write(shares + j, pick(a, b, upper, zero));
    write(shares + row + j + C, pick(a, b, zero, upper));
    write(shares + 2 * row + j, pick(c, d, lower, zero));
    write(shares + 3 * row + j + C, pick(c, d, zero, lower));
  });
}

template <class T>
void pool_backward(const Shape& s, const T* grad, const T* x, T* d_x) {
  const i64 C = s.channels, row = s.row();
#pragma omp parallel num_threads(s.threads)
  {
    std::vector<float> local(6 * row);
    float *grads = local.data(), *carried = grads + row, *shares = carried + row;  // `carried` is from the pair above.
#pragma omp for schedule(static)
    for (i64 image = 0; image < s.images; ++image) {
      std::fill(carried, carried + row, 0.f);
      for (i64 y = 0; y < s.height; ++y) {
        const i64 at = (image * s.height + y) * row;
        if (y == s.height - 1 || (y % 2 && !s.blurred)) {  // No window starts in this row.
#pragma omp simd
          for (i64 j = 0; j < row; ++j) store(d_x[at + j], carried[j]), carried[j] = 0;
          continue;
        }
        for (i64 column = 0; y % 2 == 0 && column < s.width - 1; column += 2 - s.blurred) {
          const float share = s.blurred ? 1.f / (blurs(y / 2, s.height) * blurs(column / 2, s.width)) : 1.f;
          const T* from = grad + ((image * s.down() + y / 2) * s.across() + column / 2) * C;
          each(C, [=](auto v, i64 c) { write(grads + column * C + c, share * read(v, from + c)); });
        }
        route(s, x + at, grads, shares);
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
