// The multiply-add of products and attention. A lane holds PACK operands, and adds their products to its sum.
// BYTES asks for 8-bit integers. Otherwise operands are pairs of bfloat16 where those are faster, or float32.
#pragma once
#include "vectors.h"

#if BYTES
constexpr int PACK = 4;
typedef uint8_t operand;
typedef ints totals;

#if defined(__AVX512VNNI__)
#define WEIGHT_LIMIT 127
INLINE ints dot(ints sums, words x, words w) { return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)x, (__m512i)w); }
#elif defined(__AVX512BW__)
#define WEIGHT_LIMIT 63  // two products are first added in 16 bits
INLINE ints dot(ints sums, words x, words w) {
  return sums + (ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)x, (__m512i)w), _mm512_set1_epi16(1));
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define WEIGHT_LIMIT 127
INLINE ints dot(ints sums, words x, words w) {
  return (ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)x, (__m256i)w);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define WEIGHT_LIMIT 63
INLINE ints dot(ints sums, words x, words w) {
  return sums + (ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)w), _mm256_set1_epi16(1));
}
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define WEIGHT_LIMIT 127
#define LOWEST_INPUT -128
INLINE ints dot(ints sums, words x, words w) { return vdotq_s32(sums, (int8x16_t)x, (int8x16_t)w); }
#else
#define WEIGHT_LIMIT 127
INLINE ints dot(ints sums, words x, words w) {
  for (int shift = 0; shift < 32; shift += 8) sums += (ints)(x >> shift & 255) * ((ints)(w << (24 - shift)) >> 24);
  return sums;
}
#endif
#ifndef LOWEST_INPUT
#define LOWEST_INPUT 0
#endif

// Processors with AMX run this instruction at half the rate of float32's, so they use it only through tiles.
#elif ELEMENT == 1 && defined(__AVX512BF16__) && (TILES || !defined(__AMX_BF16__))
constexpr int PACK = 2;
typedef element operand;
typedef floats totals;
INLINE floats dot(floats sums, words x, words w) { return _mm512_dpbf16_ps(sums, (__m512bh)x, (__m512bh)w); }

#else
constexpr int PACK = 1;
typedef float operand;
typedef floats totals;
INLINE floats dot(floats sums, words x, words w) { return fused((floats)x, (floats)w, sums); }
#endif

constexpr bool ROOMY = LANES != 8;  // 32 vector registers, where AVX2 has 16

// One lane's operands in every lane.
INLINE words spread(const void* from) {
  uint32_t lane;
  memcpy(&lane, from, 4);
  return words{} + lane;
}

// A vector of operands from `count` numbers or more. The missing ones read as zero.
template <class T> INLINE words operands(const T* from, long count = LANES * PACK) {
  if constexpr (PACK == 1) return (words)load(from, count);
  else {
    words x{};
    memcpy(&x, from, count >= LANES * PACK ? sizeof x : count * sizeof(T));
    return x;
  }
}

// Or the compiler loads it again for each row.
INLINE void hold(words& x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
}
