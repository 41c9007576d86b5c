// float32 matrix products for x86, where oneDNN stalls on weights that come from memory.
// The weights are packed as [panels][depth][COLUMNS].
#include <array>
#include <vector>

#include "vectors.h"

constexpr int ROWS = LANES == 16 ? 14 : 6;  // two sums for each, two weights and one input fill the registers
constexpr long BLOCK_FLOATS = LANES * 10 * 1024;  // of input at a time, to stay in the second-level cache

// Abramowitz and Stegun's erf, 7.1.26.
INLINE floats gelu(floats x) {
  floats z = (x < 0 ? -x : x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  floats tail = 0.5f * series * exponential(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

struct Panel {
  const float *weights, *bias;
  long depth, width, columns;
  bool gelu;
};

// `x` is [depth / 4][N][4]. `ahead` moves through the next panel, `stride` bytes for each four inputs, so that it arrives in time.
template <int N> static void multiply(const float* x, const Panel& panel, float* out, const char* ahead, long stride) {
  const long depth = panel.depth;
  const float* weights = panel.weights;
  floats sums[N][2];
  UNROLL for (int row = 0; row < N; row++) sums[row][0] = load(panel.bias), sums[row][1] = load(panel.bias + LANES);
  UNROLL for (int row = 0; row < N; row++)
    UNROLL for (int at = 0; at < COLUMNS; at += 16) __builtin_prefetch(out + row * panel.width + at, 1, 2);
  for (const float* end = x + N * depth; x < end; x += N * 4, weights += 4 * COLUMNS, ahead += stride) {
    __builtin_prefetch(ahead, 0, 2);
    if (LANES == 16) __builtin_prefetch(ahead + 64, 0, 2);
    UNROLL for (int k = 0; k < 4; k++) {
      floats left = load(weights + k * COLUMNS), right = load(weights + k * COLUMNS + LANES);
      asm("" : "+v"(left), "+v"(right));  // or the compiler loads them again for each row
      UNROLL for (int row = 0; row < N; row++) {
        floats input = splat(x[row * 4 + k]);
        sums[row][0] += input * left, sums[row][1] += input * right;
      }
    }
  }
  floats done[N][2];
  UNROLL for (int row = 0; row < N; row++) done[row][0] = sums[row][0], done[row][1] = sums[row][1];
  for (int row = 0; row < N; row++)
    for (long at = 0; at < panel.columns; at += LANES) {
      floats value = done[row][at / LANES];
      save(out + row * panel.width + at, panel.gelu ? gelu(value) : value, panel.columns - at);
    }
}

template <size_t... N> constexpr auto by_rows(std::index_sequence<N...>) { return std::array{multiply<N + 1>...}; }

// Rows of the input, copied in the order in which `multiply` reads them.
struct Block {
  std::vector<float> inputs;
  long count, tiles;

  long start(long tile) const { return tile * count / tiles; }  // even: a tile of few rows would wait on its own sums

  void fill(const float* x, long rows, long depth) {
    count = rows, tiles = (rows + ROWS - 1) / ROWS;
    inputs.resize(std::max<size_t>(inputs.size(), count * depth));
    float* to = inputs.data();
    for (long tile = 0; tile < tiles; tile++)
      for (long k = 0, first = start(tile), end = start(tile + 1); k < depth; k += 4)
        for (long row = first; row < end; row++, to += 4) memcpy(to, x + row * depth + k, 16);
  }

  void times(const Panel& panel, float* out) const {
    static constexpr auto BY_ROWS = by_rows(std::make_index_sequence<ROWS>());
    const char* ahead = (const char*)(panel.weights + panel.depth * COLUMNS);
    long stride = std::min(8L * LANES, (4 * COLUMNS * 4 + tiles - 1) / tiles);
    for (long tile = 0, row = 0, end; tile < tiles; tile++, row = end, ahead += stride * panel.depth / 4) {
      end = start(tile + 1);
      BY_ROWS[end - row - 1](inputs.data() + row * panel.depth, panel, out + row * panel.width, ahead, stride);
    }
  }
};

EXPORT void linear(const float* x, const float* weights, const float* bias, float* out, long rows, long depth,
                   long width, long then_gelu) {
  long most_rows = std::max(8L * ROWS, BLOCK_FLOATS / depth);
#pragma omp parallel
  {
    static thread_local Block block;
    for (long first = 0, blocks = (rows + most_rows - 1) / most_rows; blocks; blocks--, first += block.count) {
      block.fill(x + first * depth, (rows - first) / blocks, depth);
#pragma omp for schedule(guided, 2) nowait
      for (long column = 0; column < width; column += COLUMNS) {
        long columns = std::min<long>(COLUMNS, width - column);
        block.times({weights + column * depth, bias + column, depth, width, columns, bool(then_gelu)}, out + first * width + column);
      }
    }
  }
}
