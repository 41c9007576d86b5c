// float32 matrix products for AVX2, where oneDNN stalls on weights that come from memory.
// The weights are packed as [panels][depth][COLUMNS].
#include <vector>

#include "vectors.h"

constexpr int ROWS = 6;                   // 12 sums, 2 weights and 1 input fill the registers
constexpr long BLOCK_FLOATS = 80 * 1024;  // of input at a time, to stay in the second-level cache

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
  for (const float* end = x + N * depth; x < end; x += N * 4, weights += 4 * COLUMNS, ahead += stride) {
    __builtin_prefetch(ahead, 0, 2);
    UNROLL for (int k = 0; k < 4; k++) {
      floats left = load(weights + k * COLUMNS), right = load(weights + k * COLUMNS + LANES);
      asm("" : "+x"(left), "+x"(right));  // or the compiler loads them again for each row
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

extern "C" void linear(const float* x, const float* weights, const float* bias, float* out, long rows, long depth,
                       long width, long then_gelu) {
  constexpr decltype(&multiply<1>) BY_ROWS[] = {multiply<1>, multiply<2>, multiply<3>, multiply<4>, multiply<5>, multiply<6>};
  long panels = (width + COLUMNS - 1) / COLUMNS, panel_bytes = depth * COLUMNS * sizeof(float);
  long most_rows = std::max(48L, BLOCK_FLOATS / depth), blocks = std::max(1L, (rows + most_rows - 1) / most_rows);
  long block_rows = std::max(1L, (rows + blocks * ROWS - 1) / (blocks * ROWS)) * ROWS;
#pragma omp parallel
  for (long first = 0; first < rows; first += block_rows) {
    long count = std::min(block_rows, rows - first), tiles = (count + ROWS - 1) / ROWS;
    static thread_local std::vector<float> block;
    static thread_local std::vector<long> starts;  // even tiles: one with few rows would wait on its own sums
    block.resize(std::max<size_t>(block.size(), count * depth));
    starts.resize(tiles + 1);
    for (long tile = 0; tile <= tiles; tile++) starts[tile] = tile * count / tiles;
    float* inputs = block.data();
    const long* start = starts.data();
    for (long tile = 0, at = 0; tile < tiles; tile++)
      for (long k = 0; k < depth; k += 4)
        for (long row = start[tile]; row < start[tile + 1]; row++, at += 4) memcpy(inputs + at, x + (first + row) * depth + k, 16);

    long stride = std::min(64L, (4 * COLUMNS * 4 + tiles - 1) / tiles);
#pragma omp for schedule(guided, 2) nowait
    for (long index = 0; index < panels; index++) {
      long column = index * COLUMNS;
      Panel panel{weights + column * depth, bias + column, depth, width, std::min<long>(COLUMNS, width - column), bool(then_gelu)};
      const char* ahead = (const char*)panel.weights + panel_bytes;
      for (long tile = 0; tile < tiles; tile++, ahead += stride * depth / 4) {
        long row = start[tile];
        BY_ROWS[start[tile + 1] - row - 1](inputs + row * depth, panel, out + (first + row) * width + column, ahead, stride);
      }
    }
  }
}
