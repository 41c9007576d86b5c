// Adds each row's own adapter's low-rank terms to a product. Each sum runs in one order, whatever the other rows.
#include <omp.h>

#include <array>
#include <numeric>
#include <vector>

#include "dots.h"

constexpr int ROWS = ROOMY ? 16 : 12;  // their sums, one vector each, stay in registers
constexpr int OPERANDS = LANES * PACK;

EXPORT void packing(int64_t* shape) { shape[0] = LANES, shape[1] = PACK; }

// Both matrices are [rows / LANES][columns / PACK][LANES][PACK], and start that far into the weights.
struct Term { int64_t down, up, rank, first, columns; };

constexpr long pieces(long count, long size) { return (count + size - 1) / size; }

// A few rows of operands, as [columns / OPERANDS][ROWS][OPERANDS].
struct Staged {
  std::vector<words> vectors;

  void make_room(long columns) { vectors.resize(std::max<size_t>(vectors.size(), pieces(columns, OPERANDS) * ROWS)); }
  words& at(int row, long column) { return vectors[column / OPERANDS * ROWS + row]; }
};

// Gives `take` each row's sums with each LANES rows of a matrix.
template <int N, class Take> INLINE void multiply(const Staged& x, const element* weights, long depth, long width, Take take) {
  const long steps = pieces(depth, PACK);
  for (long column = 0; column < width; column += LANES) {
    floats sums[N];
    UNROLL for (int row = 0; row < N; row++) sums[row] = floats{};
    for (long step = 0; step < steps; step++, weights += OPERANDS) {
      __builtin_prefetch(weights + 32 * OPERANDS);
      words weight = operands(weights);
      hold(weight);
      const uint32_t* lanes = (const uint32_t*)&x.vectors[size_t(step) / LANES * ROWS] + size_t(step) % LANES;
      UNROLL for (int row = 0; row < N; row++) sums[row] = dot(sums[row], spread(lanes + row * LANES), weight);
    }
    take(column, sums);
  }
}

template <int N>
static void add_term(const Staged& x, Staged& narrowed, const element* weights, const Term& term, long depth, element* const* outs) {
  narrowed.make_room(term.rank);
  multiply<N>(x, weights + term.down, depth, term.rank, [&](long column, const floats* sums) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < N; row++) save((operand*)&narrowed.at(row, column) + column % OPERANDS, sums[row]);
  });
  const long first = term.first, columns = term.columns;
  multiply<N>(narrowed, weights + term.up, term.rank, columns, [=](long column, const floats* sums) __attribute__((always_inline)) {
    if (column + LANES <= columns) {
      UNROLL for (int row = 0; row < N; row++) {
        element* at = outs[row] + first + column;
        __builtin_prefetch(at + 8 * LANES, 1);
        save(at, load(at) + sums[row]);
      }
      return;
    }
    floats last[N];
    UNROLL for (int row = 0; row < N; row++) last[row] = sums[row];
    for (long row = 0, left = columns - column; row < N; row++)
      save(outs[row] + first + column, load(outs[row] + first + column, left) + last[row], left);
  });
}

template <size_t... N> constexpr auto by_rows(std::index_sequence<N...>) { return std::array{add_term<N + 1>...}; }

enum After { NOTHING, GELU, GATE };

// The one copy of this code, so that every row is rounded alike.
__attribute__((noinline)) static void activate(const element* row, element* to, long width, After after, Gate gate) {
  for (long i = 0; i < width; i += LANES) {
    const floats x = load(row + i, width - i);
    save(to + i, after == GATE ? gate(x, load(row + width + i, width - i)) : gelu(x), width - i);
  }
}

// An adapter's terms are those from its entry in `term_starts` up to the next. A row is activated while it is in the cache.
EXPORT void add_terms(element* out, const element* x, const int32_t* adapters, const element* weights, const Term* terms,
                      const int64_t* term_starts, long adapter_count, long rows, long depth, long width,
                      element* activated, long after, long tanh_gelu, double slope, double limit, double shift) {
  const Gate gate{bool(tanh_gelu), float(slope), float(limit), float(shift)};
  const long kept = after == GATE ? width / 2 : width;
  std::vector<long> ends(adapter_count + 1), order(rows);
  for (long row = 0; row < rows; row++) ends[adapters[row] + 1]++;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  for (long row = 0; row < rows; row++) order[ends[adapters[row]]++] = row;

  struct Tile { long adapter, start, rows; };
  std::vector<Tile> tiles;
  const long most_rows = std::clamp<long>(pieces(rows, omp_get_max_threads()), 4, ROWS);
  for (long adapter = 0, start = 0; adapter < adapter_count; start = ends[adapter++])
    if (after || term_starts[adapter] < term_starts[adapter + 1])
      for (long left = pieces(ends[adapter] - start, most_rows); left; start += tiles.back().rows)
        tiles.push_back({adapter, start, (ends[adapter] - start) / left--});

  static constexpr auto BY_ROWS = by_rows(std::make_index_sequence<ROWS>());
#pragma omp parallel for schedule(guided) if (tiles.size() > 1)
  for (size_t index = 0; index < tiles.size(); index++) {
    static thread_local Staged inputs, narrowed;
    const Tile tile = tiles[index];
    element* outs[ROWS];
    inputs.make_room(depth);
    for (int row = 0; row < tile.rows; row++) {
      const long place = order[tile.start + row];
      outs[row] = out + place * width;
      words* to = &inputs.at(row, 0);
      long i = 0;
      for (; i + OPERANDS <= depth; i += OPERANDS, to += ROWS) *to = operands(x + place * depth + i);
      if (i < depth) *to = operands(x + place * depth + i, depth - i);
    }
    for (long term = term_starts[tile.adapter]; term < term_starts[tile.adapter + 1]; term++)
      BY_ROWS[tile.rows - 1](inputs, narrowed, weights, terms[term], depth, outs);
    for (int row = 0; after && row < tile.rows; row++)
      activate(outs[row], activated + order[tile.start + row] * kept, kept, After(after), gate);
  }
}
