// Matrix products on packed weights, for dense layers and experts, with the bias and the activation fused in.
#include <omp.h>

#include <atomic>
#include <numeric>
#include <vector>

#include "codes.h"
#include "panels.h"

constexpr long BLOCK_LANES = LANES * 10 * 1024;  // of input at a time, to stay in the second-level cache
constexpr int TERMS = BYTES ? 3 : 1;  // for each column: its bias; and its weights' scale and sum

EXPORT void packing(int64_t* shape) {
  shape[0] = COLUMNS, shape[1] = PACK, shape[2] = STEP * PACK;
#if BYTES
  shape[3] = WEIGHT_LIMIT;
#endif
}

enum After { NOTHING, GELU, SQUARED_RELU, GATE };  // for a gate, a panel's first vector gates its second

struct Layer {
  const weight* weights;  // [experts][panels] panels
  const Codes* codes;     // in their place, if they are quantised
  const float* terms;     // [experts][panels][TERMS][COLUMNS]
  long depth, width;
  After after;
  Gate gate;

  long steps() const { return (depth + STEP * PACK - 1) / (STEP * PACK); }
  long columns() const { return after == GATE ? LANES : COLUMNS; }  // of output, from one panel
  long panels() const { return (width + columns() - 1) / columns(); }

  const weight* panel(long index) const {
#if !BYTES
    if (codes) {
      static thread_local Decoder decode;
      const long first = index % panels() * columns(), second = after == GATE ? width : 0;
      return decode(*codes, index / panels(), {first, first + (second ? second : LANES)}, {width, width + second}, depth, steps());
    }
#endif
    return weights + index * steps() * STEP_WEIGHTS;
  }
};

struct Rounding { float scale; int32_t zero; };  // a row of bytes stands for scale * (byte - zero)

#if BYTES
static Rounding stage(const element* row, long depth, operand* to) {
  floats most{}, least{}, finite{};
  for (long i = 0; i < depth; i += LANES) {
    floats x = load(row + i, depth - i);
    most = larger(most, x), least = larger(least, -x), finite += x * 0;
  }
  float below = largest(least), range = std::max(largest(most) + below, 1e-30f), inverse = 254 / range;
  if (!(sum(finite) + range * 0 == 0)) return {NAN, 0};
  int32_t zero = std::lrint(below * inverse) + LOWEST_INPUT;
  typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
  typedef uint8_t bytes __attribute__((vector_size(LANES)));
  for (long i = 0; i < depth; i += LANES) {  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    words whole = (words)fused(load(row + i, depth - i), splat(inverse), splat(12582912.f + zero));
    write(to + i, __builtin_convertvector(__builtin_convertvector(whole, halves), bytes), depth - i);
  }
  return {range / 254, zero};
}
#else
static Rounding stage(const element* row, long depth, operand* to) {
  if (sizeof(operand) == sizeof(element)) memcpy(to, row, depth * sizeof(element));
  else convert(row, to, depth);
  return {};
}
#endif

// The one copy of this code, so that every row is rounded alike.
__attribute__((noinline)) static void finish(totals (*sums)[2], int rows, const Rounding* roundings, const Layer& layer,
                                             const float* terms, long columns, element* out) {
  const After after = layer.after;
  const Gate gate = layer.gate;
  for (int row = 0; row < rows; row++, out += layer.width) {
    floats x[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float* own = terms + half * LANES;
#if BYTES
      ints whole = sums[row][half] - roundings[row].zero * __builtin_convertvector(load(own + 2 * COLUMNS), ints);
      x[half] = fused(__builtin_convertvector(whole, floats), roundings[row].scale * load(own + COLUMNS), load(own));
#else
      x[half] = sums[row][half] + load(own);
#endif
      if (after == GELU) x[half] = gelu(x[half]);
      if (after == SQUARED_RELU) x[half] = x[half] < 0 ? floats{} : x[half] * x[half];
    }
    save(out, after == GATE ? gate(x[0], x[1]) : x[0], columns);
    if (columns > LANES) save(out + LANES, x[1], columns - LANES);
  }
}

// Rows of the input, copied in the order in which `multiply` reads them.
struct Block {
  std::vector<words> inputs;
  std::vector<operand> staged;
  std::vector<Rounding> roundings;
  long count, tiles;

  long start(long tile) const { return tile * count / tiles; }  // even: a tile of few rows would wait on its own sums

  template <class Rows> void fill(Rows row_at, long rows, const Layer& layer) {
    const long steps = layer.steps(), padded = steps * STEP * PACK;
    const bool ready = !BYTES && sizeof(operand) == sizeof(element) && padded == layer.depth;
    count = rows, tiles = (rows + ROWS - 1) / ROWS;
    inputs.resize(std::max<size_t>(inputs.size(), (count * steps + ROWS) * STEP / LANES + 1));
    staged.assign(padded, 0), roundings.resize(count);
    for (long tile = 0; tile < tiles; tile++)
      for (long first = start(tile), own = start(tile + 1) - first, row = 0; row < own; row++) {
        if (!ready) roundings[first + row] = stage(row_at(first + row), layer.depth, staged.data());
        const operand* from = ready ? (const operand*)row_at(first + row) : staged.data();
        uint32_t* to = (uint32_t*)inputs.data() + (first * steps + row) * STEP;
        for (long step = 0; step < steps; step++) memcpy(to + step * own * STEP, from + step * STEP * PACK, STEP * 4);
      }
  }

  void times(const Layer& layer, long panel, long columns, element* out) const {
    const long steps = layer.steps();
    const weight* weights = layer.panel(panel);
    Ahead ahead{(const char*)(weights + steps * STEP_WEIGHTS),
                std::min<long>(64 * STEP_LINES, (STEP_WEIGHTS * sizeof(weight) + tiles - 1) / tiles)};
    if (layer.codes) ahead = {(const char*)weights, 0};  // their decoder fetches ahead
    for (long tile = 0, row = 0, end; tile < tiles; tile++, row = end, ahead.at += ahead.stride * steps) {
      end = start(tile + 1);
      for (long each = row; each < end; each++)
        for (long at = 0; at < columns; at += 64 / sizeof(element)) __builtin_prefetch(out + each * layer.width + at, 1, 2);
      totals sums[ROWS][2];
      multiply(end - row, (const uint32_t*)inputs.data() + row * steps * STEP, weights, steps, ahead, sums);
      finish(sums, end - row, &roundings[row], layer, layer.terms + panel * TERMS * COLUMNS, columns, out + row * layer.width);
    }
  }
};

// Rows that are sorted by expert, each times its expert's weights. A thread starts on a run of panels of its own, and
// then helps with the others', so that one whose core is taken holds nobody up.
template <class Rows> static void grouped(Rows row_at, const std::vector<long>& starts, const Layer& layer, element* out) {
  struct Piece { long expert, row, rows; };
  std::vector<Piece> pieces;
  const long most_rows = std::max(8L * ROWS, BLOCK_LANES / (layer.steps() * STEP));
  for (size_t expert = 0; expert + 1 < starts.size(); expert++)
    for (long row = starts[expert], end = starts[expert + 1], left = (end - row + most_rows - 1) / most_rows; left; left--) {
      pieces.push_back({long(expert), row, (end - row) / left});
      row += pieces.back().rows;
    }
  const long columns = layer.columns(), panels = layer.panels(), items = pieces.size() * panels;
  struct alignas(64) Run { std::atomic<long> taken{0}; };
  std::vector<Run> runs(omp_get_max_threads());
  const long threads = runs.size();
#pragma omp parallel
  {
    static thread_local Block block;
    [[maybe_unused]] Tiles tiles;
    for (long turn = 0, filled = -1; turn < threads; turn++) {
      long run = (omp_get_thread_num() + turn) % threads, first = run * items / threads, end = (run + 1) * items / threads;
      for (long item; (item = first + runs[run].taken++) < end;) {
        const Piece piece = pieces[item / panels];
        if (filled != item / panels) block.fill([&](long row) { return row_at(piece.row + row); }, piece.rows, layer);
        filled = item / panels;
        long column = item % panels * columns;
        block.times(layer, piece.expert * panels + item % panels, std::min(columns, layer.width - column),
                    out + piece.row * layer.width + column);
      }
    }
  }
}

EXPORT void linear(const element* x, const weight* weights, const Codes* codes, const float* terms, element* out, long rows,
                   long depth, long width, long after, long tanh_gelu, double slope, double limit, double shift) {
  Gate gate{bool(tanh_gelu), float(slope), float(limit), float(shift)};
  grouped([=](long row) { return x + row * depth; }, {0, rows}, {weights, codes, terms, depth, width, After(after), gate}, out);
}

// `inner` and `each` are room for [tokens * per_token, inner_width] and [tokens * per_token, width].
EXPORT void experts(const element* x, const int64_t* chosen, const float* shares, const weight* up, const Codes* up_codes,
                    const float* up_terms, const weight* down, const Codes* down_codes, const float* down_terms,
                    element* inner, element* each, element* out, long tokens,
                    long per_token, long expert_count, long width, long inner_width, long after, long tanh_gelu,
                    double slope, double limit, double shift) {
  long pairs = tokens * per_token;
  std::vector<long> starts(expert_count + 1), place(pairs), token_at(pairs);
  for (long pair = 0; pair < pairs; pair++) place[pair] = starts[chosen[pair] + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (long pair = 0; pair < pairs; pair++) token_at[place[pair] += starts[chosen[pair]]] = pair / per_token;

  Gate gate{bool(tanh_gelu), float(slope), float(limit), float(shift)};
  grouped([&](long row) { return x + token_at[row] * width; }, starts, {up, up_codes, up_terms, width, inner_width, After(after), gate}, inner);
  grouped([&](long row) { return inner + row * inner_width; }, starts, {down, down_codes, down_terms, inner_width, width, NOTHING}, each);
#pragma omp parallel for
  for (long token = 0; token < tokens; token++)
    for (long i = 0; i < width; i += LANES) {
      floats total{};
      for (long pair = token * per_token; pair < (token + 1) * per_token; pair++)
        total = fused(splat(shares[pair]), load(each + place[pair] * width + i, width - i), total);
      save(out + token * width + i, total, width - i);
    }
}
