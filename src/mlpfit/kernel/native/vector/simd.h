// Vectors of MLPFIT_LANES floats, in the vector extension of GCC and Clang.
//
// Everything in this folder has internal linkage, so that each instruction set keeps its own copy.

#pragma once

#include <cstdint>

#include "../matrix.h"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace mlpfit {
namespace {

constexpr int kLanes = MLPFIT_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats>
MLPFIT_INLINE Vector load(const float* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Value>
MLPFIT_INLINE Value load_like(Value, const float* from) {
  return load<Value>(from);
}

// Calls `visit(column, like)` over a row that may have no padding: for whole vectors, and then for
// single floats. `like` has the type to load there.
template <typename Visit>
MLPFIT_INLINE void along_row(Index columns, Visit visit) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) visit(column, Floats{});
  for (; column < columns; ++column) visit(column, float{});
}

template <typename Vector>
MLPFIT_INLINE void store(float* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// The first `count` lanes, of which there may be fewer than all. The rest load as zeros.
#if MLPFIT_LANES == 16
MLPFIT_INLINE Floats load_first(Index count, const float* from) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
}
MLPFIT_INLINE void store_first(Index count, float* to, Floats vector) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, vector);
}
#else
MLPFIT_INLINE Floats load_first(Index count, const float* from) {
#if MLPFIT_LANES == 8
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
#else
  return Floats{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
#endif
}
// AVX2 has a masked store too, but on many of AMD's processors it is slower than this.
MLPFIT_INLINE void store_first(Index count, float* to, Floats vector) {
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = vector[i];
  }
}
#endif

// Subtracting zero costs nothing. Adding it would, as that turns -0 into 0.
MLPFIT_INLINE Floats splat(float value) { return value - Floats{}; }

MLPFIT_INLINE Words bits_of(Floats x) { return reinterpret_cast<Words>(x); }
MLPFIT_INLINE Floats from_bits(Words bits) { return reinterpret_cast<Floats>(bits); }

constexpr std::uint32_t kSignBit = 0x80000000;

MLPFIT_INLINE Floats magnitude(Floats x) { return from_bits(bits_of(x) & ~kSignBit); }

// Unlike a processor's max, this keeps a NaN.
MLPFIT_INLINE Floats at_least(Floats x, float low) { return x < low ? splat(low) : x; }
MLPFIT_INLINE Floats at_most(Floats x, float high) { return x > high ? splat(high) : x; }

// a * b + c, rounded once. The build forbids the compiler to fuse any other, as its choice could
// differ from one tile to the next.
MLPFIT_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if MLPFIT_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif MLPFIT_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#else
  return vfmaq_f32(c, a, b);
#endif
}

}  // namespace
}  // namespace mlpfit
