// Attention over tiles, compiled for one head SIZE. A row is one head of one token.
// Prompts and decoded tokens run the same code, on blocks of keys that lie at fixed positions. A key that a row cannot
// see adds an exact zero. So a row's bits do not depend on its tile, unless its keys are split into parts and merged.
#include <omp.h>

#include <array>
#include <memory>
#include <vector>

#include "dots.h"

constexpr int VECTORS = 4, KEYS = VECTORS * LANES;  // in a block
constexpr int ROWS = 6, ACROSS = ROOMY ? 4 : 2;     // rows and vectors of the sums that the registers hold
constexpr int WIDTH = (SIZE + LANES - 1) / LANES;   // vectors in a head
constexpr int DEPTH = (SIZE + PACK - 1) / PACK;     // lanes of operands in a head
constexpr int DEPTH_VECTORS = (DEPTH + LANES - 1) / LANES;

struct Tile { int32_t first, count, base, start, end, part; };

struct State {  // of a row's softmax, over the keys so far
  floats mixed[WIDTH], total;
  float peak;
};

struct Row {
  words query[DEPTH_VECTORS];
  floats scores[VECTORS];  // for one block; and then its weights, as operands
  State state;
  float shrink;  // what the block's peak does to the earlier sums
  int32_t head, position, start, end;  // it sees the keys from start to end
};

INLINE void prefetch(const element* row) {
  UNROLL for (unsigned offset = 0; offset < SIZE * sizeof(element); offset += 64)
    __builtin_prefetch((const char*)row + offset, 0, 2);
}

// The keys from `first` to `end` of the block at `at`. The others read as zeros.
struct Block {
  long at;
  int first, end;
  const element *keys[KEYS], *values[KEYS];
};

struct Staged {
  Block blocks[2];  // this one and the next
  floats keys[DEPTH_VECTORS * LANES][VECTORS];  // a lane for each key
  words copies[KEYS / PACK][WIDTH];
  const operand* values[KEYS / PACK];  // a lane for each of a head's numbers, with PACK keys' operands

  void take_keys(const Block& block) {
    for (int v = block.first / LANES; v * LANES < block.end; v++)
      for (int d = 0; d < DEPTH_VECTORS; d++) {
        floats square[LANES];
        UNROLL for (int k = 0; k < LANES; k++) {
          long at = d * LANES * PACK;
          square[k] = (floats)operands(block.keys[v * LANES + k] + at, SIZE % (LANES * PACK) ? SIZE - at : LANES * PACK);
          int piece = d * LANES + k;  // of these keys' values, in the order in which they lie
          __builtin_prefetch(block.values[v * LANES + piece / DEPTH_VECTORS] + piece % DEPTH_VECTORS * LANES * PACK, 0, 2);
        }
        transpose(square);
        UNROLL for (int k = 0; k < LANES; k++) keys[d * LANES + k][v] = square[k];
      }
  }

  void take_values(const Block& block) {
    constexpr bool READY = ELEMENT == 0 && SIZE % LANES == 0;
    for (int k = block.first / PACK; k * PACK < block.end; k++) {
      values[k] = READY ? (const operand*)block.values[k] : (const operand*)copies[k];
      UNROLL for (int w = 0; w < (READY ? 0 : WIDTH); w++) {
        words last = (words)load(block.values[k * PACK + PACK - 1] + w * LANES, SIZE - w * LANES);
        copies[k][w] = PACK == 1 ? last : last | (words)load(block.values[k * PACK] + w * LANES, SIZE - w * LANES) >> 16;
      }
    }
  }
};

template <int R, int V> static void score(Row* rows, const Staged& staged, int vector) {
  floats sums[R][V];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = floats{};
  for (int d = 0; d < DEPTH; d++) {
    words keys[V];
    UNROLL for (int v = 0; v < V; v++) keys[v] = (words)staged.keys[d][vector + v], hold(keys[v]);
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = dot(sums[r][v], spread((uint32_t*)rows[r].query + d), keys[v]);
  }
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) rows[r].scores[vector + v] = sums[r][v];
}

// `ahead` are keys that will be read next. Memory sets the pace of decoding, so it must never be idle.
template <int R, int V>
static void mix(Row* rows, const Staged& staged, int vector, int first, int end, const element* const* ahead) {
  floats sums[R][V];
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) sums[r][v] = rows[r].state.mixed[vector + v] * rows[r].shrink;
  for (int k = first; k < end; k++) {
    UNROLL for (int i = 0; ahead && i < PACK; i++) prefetch(ahead[k * PACK + i]);
    words values[V];
    UNROLL for (int v = 0; v < V; v++) values[v] = operands(staged.values[k] + (vector + v) * LANES * PACK), hold(values[v]);
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = dot(sums[r][v], spread((uint32_t*)rows[r].scores + k), values[v]);
  }
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int v = 0; v < V; v++) rows[r].state.mixed[vector + v] = sums[r][v];
}

constexpr int MIXED = WIDTH % ACROSS == 0 ? ACROSS : WIDTH % 2 == 0 ? 2 : 1;
template <size_t... N> constexpr auto scorers(std::index_sequence<N...>) {
  return std::array{score<N / ACROSS + 1, N % ACROSS + 1>...};
}
template <size_t... N> constexpr auto mixers(std::index_sequence<N...>) { return std::array{mix<N + 1, MIXED>...}; }
constexpr auto SCORE = scorers(std::make_index_sequence<ROWS * ACROSS>());
constexpr auto MIX = mixers(std::make_index_sequence<ROWS>());

struct Step {
  const element *queries, *keys, *values;
  element* out;
  const int32_t *pages, *positions, *horizons;
  const float *sinks, *bias;
  long query_stride, key_stride, value_stride, kv_heads, group, page_size, causal, window, bias_reach;
  float scale, softcap;
  State* parts;            // each decoded token's, as [parts][heads]
  const long* first_part;  // for each decoded token
  const char* continues;   // whether its own keys take up the state that its shared prefix left

  State& part(long token, long number, long head) const { return parts[(first_part[token] + number) * kv_heads * group + head]; }

  void locate(Block& block, const Tile& tile, long kv_head, long at, long start, long end) const {
    static const element ZEROS[SIZE] = {};
    block.at = at, block.first = std::max(start - at, 0L), block.end = std::clamp<long>(end - at, 0, KEYS);
    if (!block.end) return;
    for (int k = 0; k < block.first; k++) block.keys[k] = block.values[k] = ZEROS;
    for (int k = block.end; k % LANES; k++) block.keys[k] = block.values[k] = ZEROS;
    for (long k = block.first; !page_size && k < block.end; k++) {
      block.keys[k] = keys + (tile.base + at + k) * key_stride + kv_head * SIZE;
      block.values[k] = values + (tile.base + at + k) * value_stride + kv_head * SIZE;
    }
    if (!page_size) return;
    const int32_t* page = pages + tile.base + uint32_t(at + block.first) / uint32_t(page_size);
    for (long k = block.first, offset = uint32_t(at + k) % uint32_t(page_size); k < block.end; k++) {
      block.keys[k] = keys + *page * key_stride + (kv_head * page_size + offset) * SIZE;
      block.values[k] = values + *page * value_stride + (kv_head * page_size + offset) * SIZE;
      if (++offset == page_size) offset = 0, page++;
    }
  }

  // The scores of keys from `at`, with the bias and the cap, as powers of two.
  floats adjusted(floats scores, const Row& row, int32_t at) const {
    scores *= scale;
    for (int i = 0; bias && i < LANES && at + i < row.end; i++)
      scores[i] += bias[row.head * (2 * bias_reach + 1) + bias_reach + row.position - at - i];
    return LOG2E * (softcap ? softcap * (2 * sigmoid(scores * (2 / softcap)) - 1) : scores);
  }

  // Turns V vectors of scores into weights.
  template <int V> void weigh(Row* rows, int count, int32_t at, int vector) const {
    const bool plain = !bias && !softcap;
    const float factor = scale * LOG2E;
    ints lanes;
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i;
    float falls[(ROWS + LANES - 1) / LANES * LANES] = {};
    at += vector * LANES;
    for (int r = 0; r < count; r++) {
      Row& row = rows[r];
      floats* scores = row.scores + vector;
      for (int v = 0; !plain && v < V; v++) scores[v] = adjusted(scores[v], row, at + v * LANES);
      const bool masked = row.start > at || row.end < at + V * LANES;
      floats most = splat(row.state.peak);
      UNROLL for (int v = 0; v < V; v++) {
        floats score = scores[v] * (plain ? factor : 1);
        if (masked) score = (words)(lanes + (at + v * LANES - row.start)) < uint32_t(row.end - row.start) ? score : splat(-INFINITY);
        most = larger(most, scores[v] = score);
      }
      float peak = largest(most);
      falls[r] = row.state.peak - peak, row.state.peak = peak;
    }
    for (int r = 0; r < ROWS; r += LANES) save(falls + r, power_of_two(load(falls + r)));
    for (int r = 0; r < count; r++) {
      Row& row = rows[r];
      const float peak = row.state.peak;
      floats added{};
      UNROLL for (int v = 0; v < V; v++) {
        floats weights = power_of_two(row.scores[vector + v] - peak);
        save((operand*)row.scores + (vector + v) * LANES, weights);
        added += weights;  // the same if it is fused with the last product, which is exact
      }
      row.shrink = falls[r], row.state.total = fused(row.state.total, splat(falls[r]), added);
    }
  }

  __attribute__((noinline)) void finish(const State& state, long token, long head) const {
    float total = sum(state.total) + (sinks ? std::exp2(sinks[head] * LOG2E - state.peak) : 0), share = total ? 1 / total : 1;
    element* to = out + (token * kv_heads * group + head) * SIZE;
    UNROLL for (int w = 0; w < WIDTH; w++) save(to + w * LANES, state.mixed[w] * share, SIZE - w * LANES);
  }

  void begin(Row& row, const Tile& tile, long token, long head) const {
    const element* query = queries + token * query_stride + head * SIZE;
    UNROLL for (int d = 0; d < DEPTH_VECTORS; d++) row.query[d] = operands(query + d * LANES * PACK, SIZE - d * LANES * PACK);
    if (tile.part == 1 && continues[token]) row.state = part(token, 0, head);
    else {
      UNROLL for (int w = 0; w < WIDTH; w++) row.state.mixed[w] = floats{};
      row.state.total = floats{}, row.state.peak = -1e30f;
    }
    long at = positions[token], reach = window ? window : INT32_MAX;
    row.head = head, row.position = at, row.start = std::max<long>(tile.start, at - reach + 1);
    row.end = std::max<long>(row.start, std::min<long>(tile.end, causal ? horizons[token] + 1L : at + reach));
  }

  void attend(const Tile& tile, long kv_head) const {
    static thread_local std::vector<Row> room;
    static thread_local std::unique_ptr<Staged> own = std::make_unique<Staged>();
    const long count = tile.count * group, bands = (count + ROWS - 1) / ROWS;
    room.resize(std::max<size_t>(room.size(), count));
    Row* const rows = room.data();
    Staged& staged = *own;
    long start = INT32_MAX, end = 0;
    for (long token = tile.first, r = 0; r < count; token++)
      for (long head = kv_head * group; head < (kv_head + 1) * group; head++, r++) {
        begin(rows[r], tile, token, head);
        start = std::min<long>(start, rows[r].start), end = std::max<long>(end, rows[r].end);
      }

    Block* const blocks = staged.blocks;
    locate(blocks[0], tile, kv_head, start / KEYS * KEYS, start, end);
    for (int k = blocks[0].first; page_size && k < blocks[0].end; k++) prefetch(blocks[0].keys[k]);
    for (Block *block = blocks, *next = blocks + 1; block->at < end; std::swap(block, next)) {
      // Calls `work` for each band of rows that sees some of the block, with those keys.
      auto each_band = [&](auto work) {
        for (long band = 0, first = 0; band < bands; band++) {
          int size = count / bands + (band < count % bands), low = KEYS, high = 0;
          for (Row* row = rows + first; row < rows + first + size; row++)
            low = std::min<long>(low, row->start - block->at), high = std::max<long>(high, row->end - block->at);
          if (low < std::min(high, KEYS) && high > 0) work(rows + first, size, std::max(low, 0), std::min(high, KEYS));
          first += size;
        }
      };
      staged.take_keys(*block);
      each_band([&](Row* band, int size, int low, int high) {
        low /= LANES, high = (high + LANES - 1) / LANES;
        for (int v = low; v < high; v += ACROSS) SCORE[(size - 1) * ACROSS + std::min(high - v, ACROSS) - 1](band, staged, v);
        static constexpr std::array WEIGH{&Step::weigh<1>, &Step::weigh<2>, &Step::weigh<3>, &Step::weigh<4>};
        (this->*WEIGH[high - low - 1])(band, size, block->at, low);
      });
      staged.take_values(*block);
      locate(*next, tile, kv_head, block->at + KEYS, start, end);
      const element* const* ahead = next->end ? next->keys : nullptr;
      each_band([&](Row* band, int size, int low, int high) {
        for (int w = 0; w < WIDTH; w += MIXED, ahead = nullptr)
          MIX[size - 1](band, staged, w, low / PACK, (high + PACK - 1) / PACK, ahead);
      });
    }

    for (long token = tile.first, r = 0; r < count; token++)
      for (long g = 0; g < group; g++, r++)
        if (tile.part < 0 || (tile.part == 1 && continues[token])) finish(rows[r].state, token, rows[r].head);
        else part(token, tile.part, rows[r].head) = rows[r].state;
  }

  void merge(long token, long head, int count) const {
    State whole{{}, {}, -1e30f};
    for (int number = 0; number < count; number++) whole.peak = std::max(whole.peak, part(token, number, head).peak);
    for (int number = 0; number < count; number++) {
      const State& one = part(token, number, head);
      float share = std::exp2(one.peak - whole.peak);
      whole.total += share * one.total;
      for (int w = 0; w < WIDTH; w++) whole.mixed[w] += share * one.mixed[w];
    }
    finish(whole, token, head);
  }
};

EXPORT void attend(const element* queries, const element* keys, const element* values, element* out, const int32_t* pages,
                   const int32_t* positions, const Tile* wide, const Tile* narrow, const int32_t* parts,
                   const int32_t* counts, const float* sinks, const float* bias, long bias_reach, long decoded,
                   long query_stride, long key_stride, long value_stride, long kv_heads, long group, long page_size,
                   long causal, long window, double scale, double softcap, const int32_t* horizons) {
  std::vector<long> first_part(decoded + 1);
  std::vector<char> continues(decoded);
  for (long token = 0; token < decoded; token++) first_part[token + 1] = first_part[token] + parts[token];
  for (const Tile* tile = wide; tile < wide + counts[1]; tile++)
    for (long token = tile->first; tile->part == 0 && token < tile->first + tile->count; token++)
      continues[token] = parts[token] == 2;
  static thread_local std::vector<State> states;
  states.resize(std::max<size_t>(states.size(), first_part[decoded] * kv_heads * group));
  const Step step{queries, keys, values, out, pages, positions, horizons, sinks, bias, query_stride, key_stride, value_stride,
                  kv_heads, group, page_size, causal, window, bias_reach, float(scale), float(softcap),
                  states.data(), first_part.data(), continues.data()};
#pragma omp parallel
  {
#pragma omp for schedule(dynamic) nowait
    for (long item = 0; item < counts[1] * kv_heads; item++) step.attend(wide[item / kv_heads], item % kv_heads);
    if (first_part[decoded]) {
#pragma omp barrier
    }
    const long together = counts[2] >= 4 * omp_get_num_threads() ? kv_heads : 1;  // a page's heads lie side by side
#pragma omp for schedule(dynamic, together) nowait
    for (long item = 0; item < counts[2] * kv_heads; item++) step.attend(narrow[item / kv_heads], item % kv_heads);
    if (first_part[decoded]) {
#pragma omp barrier
#pragma omp for nowait
      for (long token = 0; token < decoded; token++)
        for (long head = 0; parts[token] && !continues[token] && head < kv_heads * group; head++)
          step.merge(token, head, parts[token]);
    }
  }
}
