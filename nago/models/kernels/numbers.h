// The number types of the kernels.
#pragma once

#include <cstdint>
#include <cstring>

using i64 = std::int64_t;
using bf16 = std::uint16_t;

inline float load(float x) { return x; }
inline float load(bf16 x) {
  std::uint32_t bits = std::uint32_t(x) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}
inline void store(float& to, float x) { to = x; }
inline void store(bf16& to, float x) {  // Rounds to the nearest, ties to even. Quiet NaNs stay NaNs.
  std::uint32_t bits;
  std::memcpy(&bits, &x, 4);
  to = bf16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

#ifndef NAGO_LANES
#ifdef __AVX512F__
#define NAGO_LANES 16
#else
#define NAGO_LANES 8
#endif
#endif

constexpr i64 LANES = NAGO_LANES;
typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef bf16 Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef std::uint32_t Bits __attribute__((vector_size(4 * LANES)));

static inline Vec& at(float* p) { return *reinterpret_cast<Vec*>(p); }
static inline const Vec& at(const float* p) { return *reinterpret_cast<const Vec*>(p); }
static inline Vec at(const bf16* p) {
  return (Vec)(__builtin_convertvector(*reinterpret_cast<const Halves*>(p), Bits) << 16);
}

// Code that is written once for a whole vector and for a single number. The first argument says which.
template <class T>
static inline Vec read(Vec, const T* p) { return at(p); }
template <class T>
static inline float read(float, const T* p) { return load(*p); }
template <class T>
static inline void write(T* p, float x) { store(*p, x); }
static inline void write(float* p, Vec x) { at(p) = x; }
static inline void write(bf16* p, Vec x) {
  const Bits bits = (Bits)x;
  *reinterpret_cast<Halves*>(p) = __builtin_convertvector((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, Halves);
}

// Calls visit(Vec or float, index) for `count` numbers. The last vector may overlap the one before it, so a visit
// must not read what a visit writes.
template <class Visit>
static inline void each(i64 count, Visit visit) {
  if (count < LANES) {
    for (i64 i = 0; i < count; ++i) visit(0.f, i);
    return;
  }
  for (i64 i = 0; i < count - LANES; i += LANES) visit(Vec{}, i);
  visit(Vec{}, count - LANES);
}
