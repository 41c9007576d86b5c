// The inside of a product: a few rows of input, times one panel of COLUMNS columns of weights.
// Each sum runs along the depth in one order, so a row's bits depend on no other row.
// A panel is [depth][COLUMNS][PACK], and the rows are [depth / STEP][rows][STEP][PACK].
#pragma once
#include <array>

#include "dots.h"

constexpr int COLUMNS = 2 * LANES;
#if BYTES
typedef int8_t weight;
#else
typedef element weight;
#endif

// TILES says that the system lets this process use AMX.
#if TILES && defined(__AVX512BF16__) && (BYTES ? defined(__AMX_INT8__) : ELEMENT == 1 && defined(__AMX_BF16__))
#define AMX 1
constexpr int ROWS = 32, STEP = 16;
#else
constexpr int ROWS = (ROOMY ? 14 : 6) - (BYTES ? 1 + ROOMY : 0);  // their sums all but fill the registers
constexpr int STEP = 4;
#endif
constexpr int STEP_WEIGHTS = STEP * COLUMNS * PACK;
constexpr int STEP_LINES = std::max<int>(1, STEP_WEIGHTS * sizeof(weight) / 256);  // the most that a step fetches ahead

// Moves through the next panel, `stride` bytes a step, so that it has come from memory in time.
struct Ahead {
  const char* at;
  long stride;

  void fetch() {
    UNROLL for (int line = 0; line < STEP_LINES; line++) __builtin_prefetch(at + 64 * line, 0, 2);
    at += stride;
  }
};

#if AMX
struct Tiles {
  Tiles() {
    alignas(64) static const struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } SHAPES{
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&SHAPES);
  }
  ~Tiles() { _tile_release(); }
};
#if BYTES
#define TILE_DOT _tile_dpbusd
#else
#define TILE_DOT _tile_dpbf16ps
#endif

// It reads whole tiles of 16 rows. What lies past the last row gives sums that nobody uses.
static void multiply(int rows, const uint32_t* x, const weight* weights, long steps, Ahead ahead, totals (*sums)[2]) {
  asm volatile("" ::: "memory");  // the loads of tiles do not tell the compiler what they read
  _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
  for (; steps; steps--, x += rows * STEP, weights += STEP_WEIGHTS) {
    ahead.fetch();
    _tile_loadd(4, x, 64);
    _tile_loadd(6, weights, 128); TILE_DOT(0, 4, 6);
    _tile_loadd(7, weights + LANES * PACK, 128); TILE_DOT(1, 4, 7);
    if (rows <= 16) continue;
    _tile_loadd(5, x + 16 * STEP, 64); TILE_DOT(2, 5, 6); TILE_DOT(3, 5, 7);
  }
  _tile_stored(0, &sums[0][0], 128); _tile_stored(1, &sums[0][1], 128);
  _tile_stored(2, &sums[16][0], 128); _tile_stored(3, &sums[16][1], 128);
}
#else
struct Tiles {};

template <int N>
static void multiply_rows(const uint32_t* x, const weight* weights, long steps, Ahead ahead, totals (*done)[2]) {
  totals sums[N][2];
  UNROLL for (int row = 0; row < N; row++) sums[row][0] = sums[row][1] = totals{};
  for (; steps; steps--, x += N * STEP, weights += STEP_WEIGHTS) {
    ahead.fetch();
    UNROLL for (int k = 0; k < STEP; k++) {
      words left = operands(weights + k * COLUMNS * PACK), right = operands(weights + (k * COLUMNS + LANES) * PACK);
      hold(left), hold(right);
      UNROLL for (int row = 0; row < N; row++) {
        words input = spread(x + row * STEP + k);
        sums[row][0] = dot(sums[row][0], input, left), sums[row][1] = dot(sums[row][1], input, right);
        if (BYTES) hold((words&)sums[row][0]), hold((words&)sums[row][1]);  // or integers are added up in any order
      }
    }
  }
  UNROLL for (int row = 0; row < N; row++) done[row][0] = sums[row][0], done[row][1] = sums[row][1];
}

template <size_t... N> constexpr auto by_rows(std::index_sequence<N...>) { return std::array{multiply_rows<N + 1>...}; }

INLINE void multiply(int rows, const uint32_t* x, const weight* weights, long steps, Ahead ahead, totals (*sums)[2]) {
  static constexpr auto BY_ROWS = by_rows(std::make_index_sequence<ROWS>());
  BY_ROWS[rows - 1](x, weights, steps, ahead, sums);
}
#endif
