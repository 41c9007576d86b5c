// Quantised weights, as `Quantised` holds them. Each panel is multiplied out just before its use, and stays in the cache.
// Its numbers are those of `multiplied_out`, so a product has the bits that it would have on plain weights.
#pragma once
#include <vector>

#include "panels.h"

enum Number : int64_t { E4M3, E2M1, UINT4 };
enum ScaleType : int64_t { FLOAT32, BFLOAT16, FLOAT16, EXPONENT };

struct Codes {
  const uint8_t* codes;   // [experts][rows][depth, or half as many]
  const void* scales;     // [experts][rows][count]
  const uint8_t* zeros;   // like the scales, or null
  const int32_t* groups;  // [experts][depth], or null where a group is a run of whole words
  Number number;
  ScaleType scale_type;
  long rows, group, count;

  long row_bytes(long depth) const { return number == E4M3 ? depth : depth / 2; }
};

#if !BYTES
// A small float whose exponent and mantissa lie where a float32's do. `least` is its smallest normal number.
INLINE floats small_float(words bits, uint32_t rebias, float least) {
  floats normal = (floats)(bits + (rebias << 23)), subnormal = fused(normal, splat(2), splat(-least));
  return subnormal < normal ? subnormal : normal;
}
INLINE floats signed_as(floats x, words top) { return (floats)((words)x ^ (top & 0x80000000)); }

// The code at this place of each lane's word.
template <Number NUMBER> INLINE floats value_of(words word, int place, floats scale, floats zero) {
  if constexpr (NUMBER == E4M3) {
    words top = word << (24 - 8 * place);
    return small_float(top >> 4 & 0x07F00000, 120, 0x1p-6f) * signed_as(scale, top);
  }
#if defined(__AVX512F__) && !defined(__clang__)
  constexpr floats FLOATS{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  constexpr floats INTEGERS{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if constexpr (NUMBER == E2M1) return __builtin_shuffle(FLOATS, word >> 4 * place) * scale;
  return (__builtin_shuffle(INTEGERS, word >> 4 * place) - zero) * scale;
#else
  words top = word << (28 - 4 * place);
  if constexpr (NUMBER == E2M1) return small_float(top >> 6 & 0x01C00000, 126, 1) * signed_as(scale, top);
  return (__builtin_convertvector((ints)(top >> 28), floats) - zero) * scale;
#endif
}

// Two neighbours in depth, for half of a panel's columns.
INLINE void save_pair(weight* to, floats first, floats second) {
#if ELEMENT == 1 && defined(__AVX512BF16__)
  if constexpr (PACK == 2) {
    typedef uint16_t halves __attribute__((vector_size(64)));
    constexpr halves IN_TURN{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                             8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    __m512i pairs = _mm512_permutexvar_epi16((__m512i)IN_TURN, (__m512i)_mm512_cvtne2ps_pbh(second, first));
    memcpy(to, &pairs, sizeof pairs);
    return;
  }
#endif
  save(to, first), save(to + COLUMNS, second);
}

INLINE floats load_scales(const Codes& weights, long at, long count) {
  typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
  typedef uint8_t bytes __attribute__((vector_size(LANES)));
  if (weights.scale_type == FLOAT32) return load((const float*)weights.scales + at, count);
  if (weights.scale_type == EXPONENT)
    return (floats)(__builtin_convertvector(read<bytes>((const uint8_t*)weights.scales + at, count), words) << 23);
  words bits = __builtin_convertvector(read<halves>((const uint16_t*)weights.scales + at, count), words) << 16;
  if (weights.scale_type == BFLOAT16) return (floats)bits;
  return signed_as(small_float(bits >> 3 & 0x0FFFE000, 112, 0x1p-14f), bits);
}

class Decoder {
  std::vector<floats> scales, zeros;  // for each group, those of LANES rows
  std::vector<words> panel;

  // From rows that lie `stride` apart to vectors that each hold one place of all the rows. Rows past the last repeat it.
  template <class Load> INLINE void turn(Load load_at, long stride, int rows, floats (&turned)[LANES]) {
    UNROLL for (int row = 0; row < LANES; row++) turned[row] = load_at(std::min(row, rows - 1) * stride);
    transpose(turned);
  }

  void read_groups(const Codes& weights, long row, int rows) {
    typedef uint8_t bytes __attribute__((vector_size(LANES)));
    const long count = weights.count, end = (row + rows) * count;
    scales.resize(count + LANES), zeros.resize(count + LANES, splat(8));
    for (long first = 0, at = row * count; first < count; first += LANES, at += LANES) {
      turn([&](long to) { return load_scales(weights, at + to, end - at - to); }, count, rows, (floats(&)[LANES])scales[first]);
      auto zeros_at = [&](long to) {
        if (!weights.zeros) return splat(8);
        return __builtin_convertvector(__builtin_convertvector(read<bytes>(weights.zeros + at + to, end - at - to), ints), floats);
      };
      if (weights.number == UINT4) turn(zeros_at, count, rows, (floats(&)[LANES])zeros[first]);
    }
  }

  template <Number NUMBER, bool SCATTERED>
  void decode(const Codes& weights, long row, int rows, long depth, const int32_t* groups, weight* to) const {
    constexpr int PER_WORD = NUMBER == E4M3 ? 4 : 8;
    const long bytes = weights.row_bytes(depth), words_in_group = (weights.group + PER_WORD - 1) / PER_WORD;
    const uint8_t* from = weights.codes + row * bytes;
    const floats *scale = scales.data(), *zero = zeros.data();
    for (long done = 0, k = 0, left = words_in_group; done < bytes; done += sizeof(words)) {
      floats turned[LANES];
      const long present = std::min<long>(sizeof(words), bytes - done);
      auto whole = [&](long at) { return load((const float*)(from + done + at)); };
      auto partial = [&](long at) { floats x{}; memcpy(&x, from + done + at, present); return x; };
      if (present == sizeof(words)) turn(whole, bytes, rows, turned);
      else turn(partial, bytes, rows, turned);
      UNROLL for (int line = 0; line < LANES * LANES / 16; line++)  // the rows that come next
        __builtin_prefetch(from + LANES * (bytes + done) + 64 * line, 0, 2);
      for (int word = 0; word < (present + 3) / 4; word++, k += PER_WORD) {
        const words codes = (words)turned[word];
        const floats own_scale = *scale, own_zero = *zero;
        auto value = [&](int place) __attribute__((always_inline)) {
          if (!SCATTERED) return value_of<NUMBER>(codes, place, own_scale, own_zero);
          long group = groups[std::min(k + place, depth - 1)];
          return value_of<NUMBER>(codes, place, scale[group], zero[group]);
        };
        UNROLL for (int place = 0; place < PER_WORD; place += 2) save_pair(to + (k + place) * COLUMNS, value(place), value(place + 1));
        if (!SCATTERED && !--left) left = words_in_group, scale++, zero++;
      }
    }
  }

 public:
  // The panel whose halves start at these rows of one expert. They end before these others.
  const weight* operator()(const Codes& weights, long expert, const long (&firsts)[2], const long (&ends)[2], long depth, long steps) {
    panel.resize((steps * STEP_WEIGHTS + 8 * COLUMNS) * sizeof(weight) / sizeof(words));
    weight* out = (weight*)panel.data();
    const long whole = depth / (STEP * PACK) * STEP_WEIGHTS;  // what lies past the depth meets zeros, so it must be finite
    std::fill(out + whole, out + steps * STEP_WEIGHTS, weight{});
    const int32_t* groups = weights.groups ? weights.groups + expert * depth : nullptr;
    for (int half = 0; half < 2 && firsts[half] < ends[half]; half++) {
      const long row = expert * weights.rows + firsts[half], rows = std::min<long>(LANES, ends[half] - firsts[half]);
      static constexpr decltype(&Decoder::decode<E4M3, false>) WAYS[][2] = {
          {&Decoder::decode<E4M3, false>, &Decoder::decode<E4M3, true>},
          {&Decoder::decode<E2M1, false>, &Decoder::decode<E2M1, true>},
          {&Decoder::decode<UINT4, false>, &Decoder::decode<UINT4, true>}};
      read_groups(weights, row, rows);
      (this->*WAYS[weights.number][groups != nullptr])(weights, row, rows, depth, groups, out + half * LANES * PACK);
    }
    return out;
  }
};
#endif
