// Portable vector arithmetic. ELEMENT is how tensors are stored: 0 float32, 1 bfloat16, 2 float16.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));
typedef float quad __attribute__((vector_size(16)));

// All else is hidden, or two builds of one source in one process would share their static variables.
#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE floats splat(float x) { return x - floats{}; }
INLINE floats larger(floats a, floats b) { return a > b ? a : b; }

// a * b + c. Left to itself, a compiler for x86 rounds that once in some loops and twice in others.
INLINE floats fused(floats a, floats b, floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// `count` is below LANES only at the end of a row. The missing lanes read as zero.
template <class Vector, class T> INLINE Vector read(const T* from, long count) {
  Vector x{};
  if (count >= LANES) memcpy(&x, from, sizeof x);
  else memcpy(&x, from, count * sizeof(T));
  return x;
}
template <class Vector, class T> INLINE void write(T* to, Vector x, long count) {
  if (count >= LANES) memcpy(to, &x, sizeof x);
  else memcpy(to, &x, count * sizeof(T));
}
INLINE floats load(const float* from, long count = LANES) { return read<floats>(from, count); }
INLINE void save(float* to, floats x, long count = LANES) { write(to, x, count); }

#if ELEMENT == 0
typedef float element;
INLINE floats rounded(floats x) { return x; }
#else
#if ELEMENT == 1
typedef uint16_t element;
typedef element elements __attribute__((vector_size(LANES * 2)));
INLINE floats widen(elements x) { return (floats)(__builtin_convertvector(x, words) << 16); }
INLINE elements narrow(floats x) {
  words bits = (words)x;
  bits = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : words{} + 0x7FC00000;
  return __builtin_convertvector(bits >> 16, elements);
}
#else
typedef _Float16 element;
typedef element elements __attribute__((vector_size(LANES * 2)));
#if defined(__AVX512F__)  // or the compiler converts one number at a time
INLINE floats widen(elements x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE elements narrow(floats x) { return (elements)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__) && defined(__F16C__)
INLINE floats widen(elements x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE elements narrow(floats x) { return (elements)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE floats widen(elements x) { return __builtin_convertvector(x, floats); }
INLINE elements narrow(floats x) { return __builtin_convertvector(x, elements); }
#endif
#endif
INLINE floats rounded(floats x) { return widen(narrow(x)); }
INLINE floats load(const element* from, long count = LANES) { return widen(read<elements>(from, count)); }
INLINE void save(element* to, floats x, long count = LANES) { write(to, narrow(x), count); }
#endif

template <class From, class To> INLINE void convert(const From* from, To* to, long count) {
  for (long i = 0; i < count; i += LANES) save(to + i, load(from + i, count - i), count - i);
}

INLINE float sum(floats x) {
  union { floats whole; quad parts[LANES / 4]; } split{x};
  quad total = split.parts[0];
  for (int i = 1; i < LANES / 4; i++) total += split.parts[i];
  return (total[0] + total[2]) + (total[1] + total[3]);
}

// Swaps the lanes of `a` whose number has BIT with those of `b` whose number lacks it.
template <unsigned BIT, unsigned... I> INLINE void exchange(floats& a, floats& b, std::integer_sequence<unsigned, I...>) {
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, words{__VA_ARGS__})
#endif
  floats first = SHUFFLE(a, b, (I & BIT ? LANES + I - BIT : I)...);
  b = SHUFFLE(a, b, (I & BIT ? LANES + I : I + BIT)...), a = first;
}
using Lanes = std::make_integer_sequence<unsigned, LANES>;

template <unsigned BIT = LANES / 2> INLINE void transpose(floats (&rows)[LANES]) {
  UNROLL for (int i = 0; i < LANES; i++)
    if (!(i & BIT)) exchange<BIT>(rows[i], rows[i + BIT], Lanes());
  if constexpr (BIT > 1) transpose<BIT / 2>(rows);
}

template <unsigned BIT = LANES / 2> INLINE float largest(floats x) {
  floats other = x;
  exchange<BIT>(x, other, Lanes());
  if constexpr (BIT > 1) return largest<BIT / 2>(larger(x, other));
  return larger(x, other)[0];
}

constexpr float LOG2E = 1.44269504f;

// 2^x = 2^n 2^r with |r| <= 1/2, good to 2e-7, for x up to 127. It is 1 at 0, and 0 from -127 down. NaN stays NaN.
INLINE floats power_of_two(floats x) {
  x = larger(splat(-127), x);
  floats shifted = x + (12582912.f + 127);  // adding 1.5 * 2^23 leaves the exponent in the low bits
  floats r = x - (shifted - (12582912.f + 127)), series = splat(0.00132647272f);
  UNROLL for (float term : {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.f}) series = fused(series, r, splat(term));
  return series * (floats)((words)shifted << 23);
}

INLINE floats exponential(floats x) { return power_of_two(x > 87.f ? splat(87 * LOG2E) : x * LOG2E); }
INLINE floats sigmoid(floats x) { return 1.f / (1.f + exponential(-x)); }
INLINE floats silu(floats x) { return x * sigmoid(x); }
INLINE floats tanh_gelu_share(floats x) { return sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }  // (1 + tanh z) / 2

// Abramowitz and Stegun's erf, 7.1.26.
INLINE floats gelu(floats x) {
  floats size = (floats)((words)x & 0x7FFFFFFF), t = 1 / (1 + 0.2316419f * size);
  floats series = t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  return larger(floats{}, x) - size * series * power_of_two(-0.5f * LOG2E * x * x);
}

struct Gate {
  bool tanh_gelu;
  float slope, limit, shift;

  floats operator()(floats x, floats up) const {
    x = x > limit ? splat(limit) : x;
    up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
    return x * (tanh_gelu ? tanh_gelu_share(x) : sigmoid(slope * x)) * (up + shift);
  }
};
