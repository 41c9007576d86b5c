// Norms, RoPE, activations and the KV store. interface.py says what each does.
#include <vector>

#include "vectors.h"

constexpr long PARALLEL_FROM = 16384;  // elements; below this, waking the threads costs more

INLINE void normalize_row(float* x, long width, const float* weight, const float* bias, float eps) {
  float mean = 0;
  if (bias) {
    floats total{};
    for (long i = 0; i < width; i += LANES) total += load(x + i, width - i);
    mean = sum(total) / width;
    for (long i = 0; i < width; i += LANES) save(x + i, load(x + i, width - i) - mean, width - i);
  }
  floats squares{};
  for (long i = 0; i < width; i += LANES) squares += load(x + i, width - i) * load(x + i, width - i);
  float scale = 1 / std::sqrt(sum(squares) / width + eps);
  for (long i = 0; i < width; i += LANES) {
    floats scaled = load(x + i, width - i) * scale * load(weight + i, width - i);
    save(x + i, bias ? scaled + load(bias + i, width - i) : scaled, width - i);
  }
}

EXPORT void normalize(const element* x, element* residual, const float* weight, const float* bias,
                      element* out, long tokens, long width, double eps) {
#pragma omp parallel if (tokens * width > PARALLEL_FROM)
  {
    std::vector<float> row(width);
#pragma omp for
    for (long token = 0; token < tokens; token++) {
      for (long i = 0, at = token * width; i < width; i += LANES, at += LANES) {
        floats value = load(x + at, width - i);
        if (residual) {
          value = rounded(value + load(residual + at, width - i));
          save(residual + at, value, width - i);
        }
        save(&row[i], value, width - i);
      }
      normalize_row(row.data(), width, weight, bias, eps);
      convert(row.data(), out + token * width, width);
    }
  }
}

EXPORT void normalize_gated(const element* x, const element* gate, const float* weight, element* out, long tokens,
                            long width, long gate_stride, long group, long gate_first, double eps) {
#pragma omp parallel if (tokens * width > PARALLEL_FROM)
  {
    std::vector<float> row(group);
#pragma omp for
    for (long token = 0; token < tokens; token++)
      for (long first = 0; first < width; first += group) {
        auto apply_gate = [&] {
          for (long i = 0; i < group; i += LANES) {
            floats opening = silu(load(gate + token * gate_stride + first + i, group - i));
            save(&row[i], load(&row[i], group - i) * opening, group - i);
          }
        };
        convert(x + token * width + first, row.data(), group);
        if (gate_first) apply_gate();
        normalize_row(row.data(), group, weight + first, nullptr, eps);
        if (!gate_first) apply_gate();
        convert(row.data(), out + token * width + first, group);
      }
  }
}

EXPORT void rotate(element* qk, const int32_t* positions, const float* angles, const float* query_weight,
                   const float* key_weight, long tokens, long stride, long heads, long all_heads,
                   long size, double eps) {
  long half = size / 2;
#pragma omp parallel if (tokens * all_heads * size > PARALLEL_FROM)
  {
    std::vector<float> row(size);
#pragma omp for
    for (long token = 0; token < tokens; token++) {
      const float* angle = angles + positions[token] * size;
      for (long head = 0; head < all_heads; head++) {
        element* x = qk + token * stride + head * size;
        convert(x, row.data(), size);
        if (query_weight) normalize_row(row.data(), size, head < heads ? query_weight : key_weight, nullptr, eps);
        for (long i = 0; i < half; i += LANES) {
          floats first = load(&row[i], half - i), second = load(&row[half + i], half - i);
          floats cos = load(angle + i, half - i), sin = load(angle + half + i, half - i);
          save(x + i, first * cos - second * sin, half - i);
          save(x + half + i, second * cos + first * sin, half - i);
        }
      }
    }
  }
}

EXPORT void gate(const element* gate_up, element* out, long tokens, long width, long tanh_gelu, double slope,
                 double limit, double shift) {
  const Gate how{bool(tanh_gelu), float(slope), float(limit), float(shift)};
#pragma omp parallel for if (tokens * width > PARALLEL_FROM)
  for (long token = 0; token < tokens; token++) {
    const element* row = gate_up + token * 2 * width;
    for (long i = 0; i < width; i += LANES)
      save(out + token * width + i, how(load(row + i, width - i), load(row + width + i, width - i)), width - i);
  }
}

EXPORT void activate(const element* x, element* out, long count, long which) {
#pragma omp parallel for if (count > PARALLEL_FROM)
  for (long i = 0; i < count; i += LANES) {
    floats value = load(x + i, count - i);
    value = which == 0 ? sigmoid(value) : which == 1 ? silu(value) : which == 2 ? gelu(value) : value * tanh_gelu_share(value);
    save(out + i, value, count - i);
  }
}

EXPORT void store(const element* keys, const element* values, element* key_cache, element* value_cache,
                  const int32_t* slots, long tokens, long key_stride, long value_stride, long page_stride,
                  long kv_heads, long page_size, long size) {
#pragma omp parallel for if (tokens * kv_heads * size > PARALLEL_FROM)
  for (long token = 0; token < tokens; token++) {
    long slot = slots[token];
    for (long head = 0; slot >= 0 && head < kv_heads; head++) {
      long at = slot / page_size * page_stride + (head * page_size + slot % page_size) * size;
      memcpy(key_cache + at, keys + token * key_stride + head * size, size * sizeof(element));
      memcpy(value_cache + at, values + token * value_stride + head * size, size * sizeof(element));
    }
  }
}
