// Penalties and masks; then temperature, top-p, min-p and the seeded draw, by the method of the Triton kernel.
#include <vector>

#include "vectors.h"

// Some tokens of each row, end to end. With no counts there are none.
struct Entries {
  const int32_t* tokens;
  const float* values;
  std::vector<long> starts;

  Entries(const int32_t* counts, const int32_t* tokens, const float* values, long rows)
      : tokens(tokens), values(values), starts(rows + 1) {
    for (long row = 0; counts && row < rows; row++) starts[row + 1] = starts[row] + counts[row];
  }

  void add(long row, float* x) const {
    for (long i = starts[row]; i < starts[row + 1]; i++) x[tokens[i]] += values[i];
  }

  // All are read before any is written, since a token may be listed twice.
  void scale(long row, float* x, std::vector<float>& scaled) const {
    const int32_t* own = tokens + starts[row];
    long count = starts[row + 1] - starts[row];
    scaled.resize(count + LANES);
    for (long i = 0; i < count; i++) scaled[i] = x[own[i]];
    for (long i = 0; i < count; i += LANES) {
      floats before = load(&scaled[i]);
      save(&scaled[i], before < 0 ? before * values[row] : before / values[row]);
    }
    for (long i = 0; i < count; i++) x[own[i]] = scaled[i];
  }
};

static void forbid(const uint8_t* mask, float* x, long count) {
  words bits;
  for (int lane = 0; lane < LANES; lane++) bits[lane] = 1u << lane;
  for (long i = 0; i < count; i += LANES) {
    uint32_t allowed = mask[i / 8] >> i % 8;
    if (LANES > 8 && i + 8 < count) allowed |= mask[i / 8 + 1] << 8;
    save(x + i, (bits & allowed) != 0 ? load(x + i, count - i) : splat(-INFINITY), count - i);
  }
}

EXPORT void adjust(const element* logits, float* out, const int32_t* bias_counts, const int32_t* biased,
                   const float* bias_values, const int32_t* repeat_counts, const int32_t* repeated,
                   const float* scales, const int32_t* shift_counts, const int32_t* shifted,
                   const float* shift_values, const uint8_t* masks, const int32_t* row_masks, long octets, long rows,
                   long vocabulary) {
  Entries biases(bias_counts, biased, bias_values, rows), repeats(repeat_counts, repeated, scales, rows),
      shifts(shift_counts, shifted, shift_values, rows);
#pragma omp parallel if (rows > 1)
  {
    std::vector<float> scaled;
#pragma omp for schedule(dynamic)
    for (long row = 0; row < rows; row++) {
      float* x = out + row * vocabulary;
      convert(logits + row * vocabulary, x, vocabulary);
      biases.add(row, x);
      repeats.scale(row, x, scaled);
      shifts.add(row, x);
      if (masks && row_masks[row] >= 0) forbid(masks + row_masks[row] * octets, x, vocabulary);
    }
  }
}

// Uniform in (0, 1), from the key and the token alone. `bits` starts as the tokens.
INLINE floats uniform(uint64_t key, words bits) {
  for (uint32_t half : {uint32_t(key), uint32_t(key >> 32)}) {
    bits ^= half;
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    bits ^= bits >> 16;
  }
  floats u = (__builtin_convertvector(bits, floats) + 0.5f) * 0x1p-32f;
  return u < 1 - 0x1p-24f ? u : splat(1 - 0x1p-24f);
}

// The total weight of the tokens whose logit is above `logit`.
static float mass(const float* x, const float* weights, long count, float logit) {
  floats total{};
  for (long i = 0; i < count; i += LANES) total += load(x + i) > logit ? load(weights + i) : floats{};
  return sum(total);
}

// `x` is padded with -infinity to whole vectors.
static int32_t choose_row(const float* x, float* weights, long count, const float* settings, uint64_t key) {
  float temperature = settings[0], top_p = settings[1], min_p = settings[2], floor = settings[3];
  floats peaks = splat(-INFINITY);
  for (long i = 0; i < count; i += LANES) {
    floats value = load(x + i);
    peaks = larger(peaks, value == value ? value : splat(INFINITY));
  }
  float peak = largest(peaks);
  if (std::isinf(peak)) return -1;
  if (temperature == 0) return std::find(x, x + count, peak) - x;

  for (long i = 0; i < count; i += LANES) {
    floats value = load(x + i);
    save(weights + i, value >= floor ? exponential((value - peak) / temperature) : floats{});
  }
  float allowed_mass = top_p >= 1 ? 0 : top_p * mass(x, weights, count, -INFINITY);
  words lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  for (float ruled_out = -INFINITY;;) {
    // The largest log(weight) + Gumbel is the smallest wait / weight, with wait = -log(1 - u) >= u.
    long token = 0;
    float soonest = INFINITY;
    for (long i = 0; i < count; i += LANES) {
      floats u = uniform(key, lanes + uint32_t(i)), weight = load(weights + i);
      ints rivals = (load(x + i) > ruled_out) & (weight >= min_p) & (u < soonest * weight);
      if (sum(__builtin_convertvector(rivals, floats)) == 0) continue;
      for (int lane = 0; lane < LANES; lane++) {
        float wait = rivals[lane] ? -std::log1p(-u[lane]) / weight[lane] : INFINITY;
        if (wait < soonest) soonest = wait, token = i + lane;
      }
    }
    if (top_p >= 1 || x[token] == peak || mass(x, weights, count, x[token]) < allowed_mass) return token;
    ruled_out = x[token];
  }
}

EXPORT void choose(const element* logits, const float* settings, const uint64_t* keys, int32_t* tokens,
                   long rows, long vocabulary) {
  long count = (vocabulary + LANES - 1) / LANES * LANES;
#pragma omp parallel if (rows > 1)
  {
    std::vector<float> x(count, -INFINITY), weights(count);
#pragma omp for schedule(dynamic)
    for (long row = 0; row < rows; row++) {
      convert(logits + row * vocabulary, x.data(), vocabulary);
      tokens[row] = choose_row(x.data(), weights.data(), count, settings + row * 4, keys[row]);
    }
  }
}
