// The four steps of pytorch.py for channels-last maps on the CPU, in float32 and bfloat16; and for substitutes.py,
// BatchNorm with an activation.
// No PyTorch header is included, so this compiles in seconds, and one build serves every network.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "numbers.h"

namespace {

struct Shape {
  i64 images, pixels, channels, is_bf16, threads;
};

// A few channels do not fill a vector, so the loops run over a `row` of several pixels, against per-channel
// values that are repeated to that length. A piece of work is up to `span` elements of one image.
struct Layout {
  i64 channels, image, row, span, pieces, count;
  int threads;

  explicit Layout(const Shape& s) : channels(s.channels), image(s.pixels * s.channels) {
    i64 period = channels >= 256 ? channels : std::lcm(channels, i64(16));
    row = std::min(period * ((255 + period) / period), image);
    span = row * 32;
    pieces = (image + span - 1) / span;
    count = pieces * s.images;
    threads = image * s.images < 16384 ? 1 : int(s.threads);
  }

  std::vector<float> repeat(const float* values) const {
    std::vector<float> repeated(row);
    for (i64 i = 0; i < row; i += channels) std::copy(values, values + channels, &repeated[i]);
    return repeated;
  }

  // Calls visit(offset, length) for each row of a piece.
  template <class Visit>
  void rows(i64 piece, Visit visit) const {
    i64 base = piece / pieces * image, begin = piece % pieces * span, end = std::min(begin + span, image);
    for (i64 at = begin; at < end; at += row) visit(base + at, std::min(row, end - at));
  }
};

// For each channel, the sums of a and of a * (b - centre), where `term` gives a from its offset, its place in the row,
// and b - centre. Rounding stays small, since floats add up one piece only, and it repeats exactly, since each thread
// has fixed pieces.
template <class T, class Term>
std::vector<double> channel_sums(const Layout& l, const T* b, const float* centre, Term term) {
  std::vector<float> centres = l.repeat(centre);
  std::vector<double> partial(l.threads * 2 * l.row), sums(2 * l.channels);
#pragma omp parallel num_threads(l.threads)
  {
    std::vector<float> local(2 * l.row);
    float *first = local.data(), *second = first + l.row;
    const float* c = centres.data();
    double* mine = &partial[omp_get_thread_num() * 2 * l.row];
#pragma omp for schedule(static)
    for (i64 piece = 0; piece < l.count; ++piece) {
      l.rows(piece, [=](i64 at, i64 n) {
#pragma omp simd
        for (i64 j = 0; j < n; ++j) {
          float y = load(b[at + j]) - c[j], x = term(at + j, j, y);
          first[j] += x;
          second[j] += x * y;
        }
      });
      for (i64 j = 0; j < 2 * l.row; ++j) mine[j] += first[j], first[j] = 0;
    }
  }
  for (i64 part = 0; part < l.threads * 2; ++part)
    for (i64 j = 0; j < l.row; j += l.channels)
      for (i64 c = 0; c < l.channels; ++c) sums[part % 2 * l.channels + c] += partial[part * l.row + j + c];
  return sums;
}

template <class T>
void normalize(const Shape& s, const T* z, const float* gamma, const float* beta, float* running_mean,
               float* running_var, double momentum, double eps, float* affine) {
  const i64 C = s.channels;
  const double count = s.images * s.pixels;
  float* mean = affine + 2 * C;
  std::fill(mean, mean + C, 0.f);
  std::vector<double> sums;
  // The first image's mean is near enough for the squares about it not to cancel, so all are read only once.
  for (const Shape& part : {Shape{1, s.pixels, C, s.is_bf16, s.threads}, s}) {
    sums = channel_sums(Layout(part), z, mean, [](i64, i64, float centred) { return centred; });
    for (i64 c = 0; c < C; ++c) mean[c] += sums[c] / (part.images * part.pixels);
  }
  for (i64 c = 0; c < C; ++c) {
    double rest = sums[c] / count, variance = std::max(sums[C + c] / count - rest * rest, 0.0);
    double inverse = 1 / std::sqrt(variance + eps);
    affine[c] = gamma[c] * inverse;
    affine[C + c] = beta[c] - mean[c] * affine[c];
    affine[3 * C + c] = inverse;
    running_mean[c] += momentum * (mean[c] - running_mean[c]);
    running_var[c] += momentum * (variance * count / (count - 1) - running_var[c]);
  }
}

// `term` is as in `channel_sums`. It gives each number of `grad`, which it may be the first to write.
template <class T, class Term>
void normalize_backward(const Shape& s, const T* grad, const T* z, const float* affine, T* d_z, float* d_gamma,
                        float* d_beta, Term term) {
  Layout l(s);
  const i64 C = s.channels;
  const float *mean = affine + 2 * C, *inverse = affine + 3 * C;
  std::vector<double> sums = channel_sums(l, z, mean, term);
  std::vector<float> slope(C), offset(C);
  for (i64 c = 0; c < C; ++c) {
    double share = -double(affine[c]) / (s.images * s.pixels);
    d_beta[c] = sums[c];
    d_gamma[c] = sums[C + c] * inverse[c];
    slope[c] = share * inverse[c] * d_gamma[c];
    offset[c] = share * d_beta[c];
  }
  std::vector<float> scales = l.repeat(affine), means = l.repeat(mean);
  std::vector<float> slopes = l.repeat(slope.data()), offsets = l.repeat(offset.data());
  const float *a = scales.data(), *m = means.data(), *p = slopes.data(), *q = offsets.data();
#pragma omp parallel for schedule(static) num_threads(l.threads)
  for (i64 piece = 0; piece < l.count; ++piece)
    l.rows(piece, [=](i64 at, i64 n) {
#pragma omp simd
      for (i64 j = 0; j < n; ++j)
        store(d_z[at + j], a[j] * load(grad[at + j]) + p[j] * (load(z[at + j]) - m[j]) + q[j]);
    });
}

using Repeated = std::vector<std::vector<float>>;

// The inputs of a mix. `weights` is null, or (inputs, columns) with one column, or one for each image.
struct Terms {
  i64 count, columns;
  const void* const* xs;
  const float* const* affines;
  const float* weights;

  i64 index(i64 input, i64 image) const { return input * columns + (columns > 1 ? image : 0); }
  float weight(i64 input, i64 image) const { return weights ? weights[index(input, image)] : 1.f; }
  Repeated repeated(const Layout& l, i64 part) const {
    Repeated result;
    for (i64 i = 0; i < count; ++i) result.push_back(l.repeat(affines[i] + part * l.channels));
    return result;
  }
};

// Within 3e-7 of the true value, in a form that compilers vectorise. e^-x is 2^n times a polynomial of the rest.
inline float sigmoid(float x) {
  float power = -1.44269504f * x;
  power = power > -80.f ? power : -80.f;
  power = power < 80.f ? power : 80.f;
  const std::int32_t biased = std::int32_t(power + 127.5f), bits = biased << 23;
  const float r = (power - float(biased - 127)) * 0.693147181f;
  const float rest = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  float scale;
  std::memcpy(&scale, &bits, 4);
  return 1 / (1 + scale * rest);
}

// Adds the terms of one row of an image to `total`.
template <class T>
inline void add_terms(const Terms& terms, const Repeated& scales, const Repeated& shifts, i64 image, i64 at, i64 n,
                      float* total) {
  for (i64 i = 0; i < terms.count; ++i) {
    const T* x = static_cast<const T*>(terms.xs[i]) + at;
    const float *a = scales[i].data(), *b = shifts[i].data(), w = terms.weight(i, image);
#pragma omp simd
    for (i64 j = 0; j < n; ++j) total[j] += w * (a[j] * load(x[j]) + b[j]);
  }
}

template <class T>
void mix(const Shape& s, const Terms& terms, bool relu, bool silu, T* out) {
  Layout l(s);
  auto scales = terms.repeated(l, 0), shifts = terms.repeated(l, 1);
  const float floor = relu ? 0.f : -INFINITY;
#pragma omp parallel num_threads(l.threads)
  {
    std::vector<float> local(l.row);
    float* total = local.data();
#pragma omp for schedule(static)
    for (i64 piece = 0; piece < l.count; ++piece)
      l.rows(piece, [&](i64 at, i64 n) {
        add_terms<T>(terms, scales, shifts, piece / l.pieces, at, n, total);
        if (silu) {
#pragma omp simd
          for (i64 j = 0; j < n; ++j) total[j] *= sigmoid(total[j]);
        }
#pragma omp simd
        for (i64 j = 0; j < n; ++j) {
          store(out[at + j], total[j] < floor ? floor : total[j]);  // A NaN passes, as it does in torch.relu.
          total[j] = 0;
        }
      });
  }
}

template <class T>
void mix_backward(const Shape& s, const Terms& terms, const T* grad, const T* rectified, bool silu,
                  void* const* d_xs, float* d_weights) {
  Layout l(s);
  auto scales = terms.repeated(l, 0), shifts = terms.repeated(l, 1);
  std::vector<double> dots(l.count * terms.count);
#pragma omp parallel num_threads(l.threads)
  {
    // Each input's products add up along a whole row, since one running sum would stall the vector units.
    std::vector<float> local((1 + terms.count) * l.row);
    float* g = local.data();
#pragma omp for schedule(static)
    for (i64 piece = 0; piece < l.count; ++piece) {
      l.rows(piece, [&](i64 at, i64 n) {
        if (silu) {
          std::fill(g, g + n, 0.f);
          add_terms<T>(terms, scales, shifts, piece / l.pieces, at, n, g);
#pragma omp simd
          for (i64 j = 0; j < n; ++j) {
            float gate = sigmoid(g[j]);
            g[j] = load(grad[at + j]) * gate * (1 + g[j] * (1 - gate));
          }
        } else {
          const T* gate = rectified ? rectified : grad;
          const float floor = rectified ? 0.f : -INFINITY;
#pragma omp simd
          for (i64 j = 0; j < n; ++j) {
            float value = load(grad[at + j]);
            g[j] = load(gate[at + j]) <= floor ? 0.f : value;
          }
        }
        for (i64 i = 0; i < terms.count; ++i) {
          T* d_x = static_cast<T*>(d_xs[i]) + at;
          const float w = terms.weight(i, piece / l.pieces);
#pragma omp simd
          for (i64 j = 0; j < n; ++j) store(d_x[j], w * g[j]);
          if (!d_weights) continue;
          const T* x = static_cast<const T*>(terms.xs[i]) + at;
          const float *a = scales[i].data(), *b = shifts[i].data();
          float* products = g + (1 + i) * l.row;
#pragma omp simd
          for (i64 j = 0; j < n; ++j) products[j] += g[j] * (a[j] * load(x[j]) + b[j]);
        }
      });
      for (i64 i = 0; d_weights && i < terms.count; ++i) {
        float *products = g + (1 + i) * l.row, dot = 0;
#pragma omp simd reduction(+ : dot)
        for (i64 j = 0; j < l.row; ++j) dot += products[j], products[j] = 0;
        dots[piece * terms.count + i] = dot;
      }
    }
  }
  if (!d_weights) return;
  std::vector<double> sums(terms.count * terms.columns);
  for (i64 piece = 0; piece < l.count; ++piece)
    for (i64 i = 0; i < terms.count; ++i) sums[terms.index(i, piece / l.pieces)] += dots[piece * terms.count + i];
  std::copy(sums.begin(), sums.end(), d_weights);
}

// In the order of ACTIVATIONS in native.py.
enum Activation { IDENTITY, RELU, RELU6, HARDSWISH, SILU };

inline float clamped(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

template <Activation kind>
inline float activated(float x) {
  if (kind == RELU) return x < 0.f ? 0.f : x;
  if (kind == RELU6) return clamped(x, 0.f, 6.f);
  if (kind == HARDSWISH) return x * clamped(x * (1.f / 6) + 0.5f, 0.f, 1.f);
  return kind == SILU ? x * sigmoid(x) : x;
}

template <Activation kind>
inline float slope_at(float x) {
  if (kind == RELU) return x > 0.f ? 1.f : 0.f;
  if (kind == RELU6) return x > 0.f && x < 6.f ? 1.f : 0.f;
  if (kind == HARDSWISH) return x <= -3.f ? 0.f : x < 3.f ? x * (1.f / 3) + 0.5f : 1.f;
  if (kind == IDENTITY) return 1.f;
  const float gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

template <Activation kind>
void activate(const Shape& s, const float* z, const float* affine, float* out) {
  Layout l(s);
  std::vector<float> scales = l.repeat(affine), shifts = l.repeat(affine + s.channels);
  const float *a = scales.data(), *b = shifts.data();
#pragma omp parallel for schedule(static) num_threads(l.threads)
  for (i64 piece = 0; piece < l.count; ++piece)
    l.rows(piece, [=](i64 at, i64 n) {
#pragma omp simd
      for (i64 j = 0; j < n; ++j) out[at + j] = activated<kind>(a[j] * z[at + j] + b[j]);
    });
}

// The gradient of the normalised map needs no memory of its own, as each number of `d_z` is read before it is written.
template <Activation kind>
void activate_backward(const Shape& s, const float* grad, const float* z, const float* affine, float* d_z,
                       float* d_gamma, float* d_beta) {
  Layout l(s);
  std::vector<float> scales = l.repeat(affine), shifts = l.repeat(affine + s.channels);
  const float *a = scales.data(), *b = shifts.data();
  normalize_backward(s, kind == IDENTITY ? grad : d_z, z, affine, d_z, d_gamma, d_beta, [=](i64 at, i64 j, float) {
    return kind == IDENTITY ? grad[at] : d_z[at] = grad[at] * slope_at<kind>(a[j] * z[at] + b[j]);
  });
}

template <class Run>
void with_activation(int kind, Run run) {
  if (kind == IDENTITY) run(std::integral_constant<Activation, IDENTITY>{});
  if (kind == RELU) run(std::integral_constant<Activation, RELU>{});
  if (kind == RELU6) run(std::integral_constant<Activation, RELU6>{});
  if (kind == HARDSWISH) run(std::integral_constant<Activation, HARDSWISH>{});
  if (kind == SILU) run(std::integral_constant<Activation, SILU>{});
}

template <class Run>
void typed(const Shape* s, Run run) {
  s->is_bf16 ? run(bf16{}) : run(float{});
}

}  // namespace

extern "C" {

void nago_normalize(const Shape* s, const void* z, const float* gamma, const float* beta, float* running_mean,
                    float* running_var, float* affine, double momentum, double eps) {
  typed(s, [&](auto t) {
    normalize(*s, static_cast<const decltype(t)*>(z), gamma, beta, running_mean, running_var, momentum, eps, affine);
  });
}

void nago_normalize_backward(const Shape* s, const void* grad, const void* z, const float* affine, void* d_z,
                             float* d_gamma, float* d_beta) {
  typed(s, [&](auto t) {
    using T = decltype(t);
    const T* g = static_cast<const T*>(grad);
    normalize_backward(*s, g, static_cast<const T*>(z), affine, static_cast<T*>(d_z), d_gamma, d_beta,
                       [=](i64 at, i64, float) { return load(g[at]); });
  });
}

void nago_activate(const Shape* s, const float* z, const float* affine, float* out, int kind) {
  with_activation(kind, [&](auto k) { activate<k()>(*s, z, affine, out); });
}

void nago_activate_backward(const Shape* s, const float* grad, const float* z, const float* affine, float* d_z,
                            float* d_gamma, float* d_beta, int kind) {
  with_activation(kind, [&](auto k) { activate_backward<k()>(*s, grad, z, affine, d_z, d_gamma, d_beta); });
}

void nago_mix(const Shape* s, const Terms* terms, void* out, int relu, int silu) {
  typed(s, [&](auto t) { mix(*s, *terms, relu, silu, static_cast<decltype(t)*>(out)); });
}

void nago_mix_backward(const Shape* s, const Terms* terms, const void* grad, const void* rectified,
                       void* const* d_xs, float* d_weights, int silu) {
  typed(s, [&](auto t) {
    using T = decltype(t);
    mix_backward(*s, *terms, static_cast<const T*>(grad), static_cast<const T*>(rectified), silu, d_xs, d_weights);
  });
}
}
