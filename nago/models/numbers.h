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
