// The short convolution and the recurrence of hybrid models. interface.py says what each does.
#include <vector>

#include "vectors.h"

struct Span { int32_t first, count, base, length; };
struct Slots { int32_t source, target; };  // negative for none

constexpr long CHANNELS = 1024;  // in one thread's piece of a convolution

EXPORT void convolve(const element* x, const float* weight, const float* bias, element* recent, element* out,
                     const Span* spans, const Slots* slots, const int32_t* counts, long stride, long channels,
                     long taps) {
  static const element ZEROS[CHANNELS] = {};
  long pieces = (channels + CHANNELS - 1) / CHANNELS, kept = taps - 1;
#pragma omp parallel for schedule(dynamic)
  for (long item = 0; item < counts[0] * pieces; item++) {
    Span span = spans[item / pieces];
    auto [source, target] = slots[item / pieces];
    long first = item % pieces * CHANNELS, width = std::min(CHANNELS, channels - first);
    auto input = [&, source = source](long token) {
      if (token >= 0) return x + (span.first + token) * stride + first;
      return source < 0 ? ZEROS : recent + (source * kept + kept + token) * channels + first;
    };
    std::vector<const element*> rows(taps);
    for (long token = 0; token < span.count; token++) {
      for (long tap = 0; tap < taps; tap++) rows[tap] = input(token - kept + tap);
      for (long i = 0; i < width; i += LANES) {
        floats total = load(bias + first + i, width - i);
        for (long tap = 0; tap < taps; tap++)
          total += load(rows[tap] + i, width - i) * load(weight + tap * channels + first + i, width - i);
        save(out + (span.first + token) * channels + first + i, silu(total), width - i);
      }
    }
    for (long row = 0; target >= 0 && row < kept; row++)  // oldest first, as the slots may be one
      memcpy(recent + (target * kept + row) * channels + first, input(span.count - kept + row), width * sizeof(element));
  }
}

constexpr int N = LANES == 16 ? 4 : 2;  // vectors across a strip of the state, which stays in the first-level cache
constexpr int STRIP = N * LANES;

struct Token { float decay, strength, overlap; };  // overlap is query . key

// One head's queries and keys for a span, in float32, and what each token does to the state.
struct Head {
  std::vector<float> queries, keys;
  std::vector<Token> tokens;
};

INLINE float dot(const float* a, const float* b, long size) {
  floats total{};
  for (long i = 0; i < size; i += LANES) total += load(a + i, size - i) * load(b + i, size - i);
  return sum(total);
}

INLINE void set_length(float* x, long size, float length) {
  float scale = length / std::sqrt(dot(x, x, size) + 1e-6f);
  for (long i = 0; i < size; i += LANES) save(x + i, load(x + i, size - i) * scale, size - i);
}

// Each pass over the strip writes one token, and reads the result with the next token's query and key.
template <bool DELTA, bool WHOLE>
static void recur_strip(const Head& head, long count, const element* values, long stride, float skip, const float* source,
                        float* target, element* out, long out_stride, long key_size, long value_size, long columns,
                        const float* ahead) {
  auto width = [=](int n) { return WHOLE ? long(LANES) : std::max(columns - n * LANES, 0L); };
  floats strip[key_size][N], written[N], by_query[N] = {}, by_key[N] = {};
  const float *query = head.queries.data(), *key = head.keys.data();
  auto read = [&](long d, int n, floats state) {
    strip[d][n] = state;
    by_query[n] = fused(splat(query[d]), state, by_query[n]);
    if (DELTA) by_key[n] = fused(splat(key[d]), state, by_key[n]);
  };
  for (long d = 0; d < key_size; d++) {
    UNROLL for (int at = 0; at < STRIP; at += 16) __builtin_prefetch(ahead + d * STRIP + at, 1, 2);
    UNROLL for (int n = 0; n < N; n++) read(d, n, source ? load(source + d * value_size + n * LANES, width(n)) : floats{});
  }
  for (long index = 0;; index++, values += stride, out += out_stride) {
    const Token token = head.tokens[index];
    UNROLL for (int n = 0; n < N; n++) {
      floats value = load(values + n * LANES, width(n));
      written[n] = token.strength * (DELTA ? value - token.decay * by_key[n] : value);
      save(out + n * LANES, token.decay * by_query[n] + token.overlap * written[n] + skip * value, width(n));
      by_query[n] = by_key[n] = floats{};
    }
    const float* own_key = key;
    auto updated = [&](long d, int n) { return fused(splat(token.decay), strip[d][n], own_key[d] * written[n]); };
    if (index + 1 == count) {
      for (long d = 0; target && d < key_size; d++)
        UNROLL for (int n = 0; n < N; n++) save(target + d * value_size + n * LANES, updated(d, n), width(n));
      return;
    }
    query += key_size, key += key_size;
    for (long d = 0; d < key_size; d++)
      UNROLL for (int n = 0; n < N; n++) read(d, n, updated(d, n));
  }
}

EXPORT void recur(const element* queries, const element* keys, const element* values, const element* steps,
                  const element* strengths, const float* rate, const float* step_bias, const float* skip, float* states,
                  element* out, const Span* spans, const Slots* slots, const int32_t* counts, long stride,
                  long step_stride, long key_heads, long heads, long key_size, long value_size) {
  long group = heads / key_heads, head_floats = key_size * value_size;
#pragma omp parallel for schedule(dynamic, 2)
  for (long item = counts[0] * key_heads - 1; item >= 0; item--) {  // prompts come last, and take longest
    static thread_local Head head;
    Span span = spans[item / key_heads];
    Slots slot = slots[item / key_heads];
    long key_head = key_heads - 1 - item % key_heads;
    head.queries.resize(span.count * key_size), head.keys.resize(span.count * key_size), head.tokens.resize(span.count);
    for (long token = 0; token < span.count; token++) {
      float *query = &head.queries[token * key_size], *key = &head.keys[token * key_size];
      convert(queries + (span.first + token) * stride + key_head * key_size, query, key_size);
      convert(keys + (span.first + token) * stride + key_head * key_size, key, key_size);
      if (strengths) set_length(query, key_size, 1 / std::sqrt(float(key_size))), set_length(key, key_size, 1);
      head.tokens[token].overlap = dot(query, key, key_size);
    }
    for (long h = key_head * group; h < (key_head + 1) * group; h++) {
      for (long token = 0, at = span.first * step_stride + h; token < span.count; token++, at += step_stride) {
        float step = load(steps + at, 1)[0] + step_bias[h];
        step = step > 20 ? step : std::log1p(std::exp(step));
        head.tokens[token].decay = std::exp(rate[h] * step);
        head.tokens[token].strength = strengths ? 1 / (1 + std::exp(-load(strengths + at, 1)[0])) : step;
      }
      auto state = [&](long index, long column) {
        return index < 0 ? nullptr : states + (index * heads + h) * head_floats + column;
      };
      const float* next_head = states + (std::max({slot.source, slot.target, 0}) * heads + h + 1) * head_floats;
      for (long column = 0; column < value_size; column += STRIP) {
        bool whole = column + STRIP <= value_size;
        auto run = strengths ? (whole ? recur_strip<true, true> : recur_strip<true, false>)
                             : (whole ? recur_strip<false, true> : recur_strip<false, false>);
        run(head, span.count, values + span.first * stride + h * value_size + column, stride, skip[h],
            state(slot.source, column), state(slot.target, column), out + (span.first * heads + h) * value_size + column,
            heads * value_size, key_size, value_size, value_size - column, next_head + column * key_size);
      }
    }
  }
}
