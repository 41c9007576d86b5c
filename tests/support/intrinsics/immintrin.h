// Stands in for the instructions that a test's processor may lack, as Intel's manual describes them.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

static inline float from_bfloat16(uint16_t x) {
  uint32_t bits = uint32_t(x) << 16;
  float out;
  memcpy(&out, &bits, 4);
  return out;
}

static __attribute__((noinline)) __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

static __attribute__((noinline)) __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; i--) sums[i / 2] += from_bfloat16(a[i]) * from_bfloat16(b[i]);
  return sums;
}

static __attribute__((noinline)) __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 64; i++) sums[i / 4] += uint8_t(a[i / 4] >> i % 4 * 8) * int8_t(b[i / 4] >> i % 4 * 8);
  return sums;
}

static inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m512bh out;
  for (int i = 0; i < 32; i++) {
    uint32_t bits = i < 16 ? ((__m512i)low)[i] : ((__m512i)high)[i - 16];
    out[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return out;
}

static inline __m512i _mm512_permutexvar_epi16(__m512i places, __m512i from) {
  __m512bh out;
  for (int i = 0; i < 32; i++) out[i] = ((__m512bh)from)[((__m512bh)places)[i] % 32];
  return (__m512i)out;
}

// AMX. The processor faults on a tile that this thread has not configured, and only whole tiles are used.
union Register {
  uint8_t bytes[16][64];
  uint16_t halves[16][32];
  int32_t integers[16][16];
  float floats[16][16];
};
static thread_local Register registers[8];
static thread_local bool configured;

static inline Register& tile(int number) {
  if (!configured) abort();
  return registers[number];
}
static inline void _tile_loadconfig(const void* config) {
  uint8_t expected[64] = {1};
  for (int i = 0; i < 8; i++) expected[16 + 2 * i] = 64, expected[48 + i] = 16;
  configured = !memcmp(config, expected, 64);
}
static inline void _tile_release() { configured = false; }
static inline void _tile_zero(int number) { tile(number) = {}; }
static inline void _tile_loadd(int number, const void* from, long stride) {
  for (int row = 0; row < 16; row++) memcpy(tile(number).bytes[row], (const char*)from + row * stride, 64);
}
static inline void _tile_stored(int number, void* to, long stride) {
  for (int row = 0; row < 16; row++) memcpy((char*)to + row * stride, tile(number).bytes[row], 64);
}
static inline void _tile_dpbf16ps(int sums, int a, int b) {
  Register &c = tile(sums), &x = tile(a), &w = tile(b);
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 32; k++)
      for (int n = 0; n < 16; n++) c.floats[m][n] += from_bfloat16(x.halves[m][k]) * from_bfloat16(w.halves[k / 2][2 * n + k % 2]);
}
static inline void _tile_dpbusd(int sums, int a, int b) {
  Register &c = tile(sums), &x = tile(a), &w = tile(b);
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 64; k++)
      for (int n = 0; n < 16; n++) c.integers[m][n] += x.bytes[m][k] * int8_t(w.bytes[k / 4][4 * n + k % 4]);
}
