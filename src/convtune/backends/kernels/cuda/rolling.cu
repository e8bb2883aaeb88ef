// Narrow groups with the filter in registers: forward and backward_input.
//
//   result[point, k] = epilogue(sum over taps and c of source[joined(point, tap), c] * w[k, tap, c])
//
// Layout: a block rolls down a run of the sheet, with STAGES - 1 steps of the source on their way.
// A warp reads a source row once for each column of the window, and adds it to all the result rows
// that it touches: row tap r takes line ROW_LINE[r] to the results that end ROW_AGE[r] steps later.
// A strided backward_input has a phase of results for each remainder of row and of column.
// Results wait one step in shared memory, in the place of their side input, and leave in pieces.
// Where groups share a product, the block RECOMPUTES its results that are NaN.
// With HAS_STATISTICS, a thread also adds up the results that it rounds.
//
// Bound: memory bandwidth. At 32 channels a group, the tensor cores take about as long.

#include "epilogue.cuh"
#include "recompute.cuh"
#include "sheet.cuh"
#include "rolling_weights.cuh"
#include "rolling_statistics.cuh"

struct Arguments {
  Sheet source, result;
  Runs runs;
  const Element* filter;
  int filter_pieces;
  Epilogue epilogue;
  Recompute recompute;
  BlockParts parts;
};

constexpr int PHASES = Result::LINES * Result::SCALE;
constexpr int AHEAD = STAGES - 1;
constexpr bool RECOMPUTES = GROUP_FILTERS < BUNDLE_FILTERS;

using Sums = float[LAG + 1][PHASES][STRIP][OCTETS][4];  // By the steps that they have yet to go.
using Weights = unsigned[ROW_TAPS][PAIRS][OCTETS][2];

// Before products these moves cost nothing: a sum need not end in the registers where it began.
INLINE void grow_older(Sums& sums, const float (&starts)[OCTETS][2]) {
#pragma unroll
  for (int i = 0; i < (LAG + 1) * PHASES; ++i) {
    const int age = i / PHASES, phase = i % PHASES;
    const bool is_new = age >= PHASE_LAG[phase / Result::SCALE];
#pragma unroll
    for (int j = 0; j < STRIP * OCTETS * 4; ++j) {
      const int m = j / 4 / OCTETS, n = j / 4 % OCTETS;
      sums[age][phase][m][n][j % 4] = is_new ? starts[n][j % 2] : sums[age + !is_new][phase][m][n][j % 4];
    }
  }
}

INLINE void add_products(Sums& sums, const char* own, const Weights& weights) {
#pragma unroll
  for (int i = 0; i < Source::LINES * PAIRS * STRIP; ++i) {
    const int line = i / STRIP / PAIRS, pair = i / STRIP % PAIRS, m = i % STRIP;
    const char* row = own + line * Source::LINE_BYTES + 16 * m * Source::PITCH;
    unsigned left[4];
    if (is_whole_pair(pair)) load_matrices<4, false>(left, row + chunk_offset(pair, lane_index() / 16));
    else load_matrices<2, false>(left, row + chunk_offset(pair, 0));
#pragma unroll
    for (int j = 0; j < ROW_TAPS * OCTETS; ++j) {
      const int r = j / OCTETS, n = j % OCTETS;
      if (ROW_LINE[r] != line) continue;
      float* sum = sums[ROW_AGE[r]][ROW_PHASE[r] * Result::SCALE + PAIR_PHASE[pair]][m][n];
      if (is_whole_pair(pair)) multiply(sum, left, weights[r][pair][n]);
      else multiply_half(sum, left, weights[r][pair][n][0]);
    }
  }
}

INLINE void finish_oldest(char* own, const Sums& sums, const Terms (&terms)[OCTETS][2], bool& saw_nan,
                          Rounded& rounded) {
#pragma unroll
  for (int i = 0; i < PHASES * 2 * STRIP; ++i) {
    const int phase = i / (2 * STRIP), eighth = i % (2 * STRIP);
    char* point = own + phase / Result::SCALE * Result::LINE_BYTES +
                  phase % Result::SCALE * Result::PLANE_BYTES + 8 * eighth * Result::PITCH;
#pragma unroll
    for (int n = 0; n < OCTETS; ++n) {
      const float* pair = sums[0][phase][eighth / 2][n] + eighth % 2 * 2;
      saw_nan |= has_nan(pair[0], pair[1]);
      rounded[eighth].words[n] = finish_pair(point + 16 * n, pair, terms[n][0], terms[n][1]).words[0];
    }
  }
}

INLINE void recompute_run(const Arguments& args, int slab, const Run& run) {
  constexpr int CHANNELS = BUNDLES * Result::WIDTH;
  const Sheet& sheet = args.result;
#pragma unroll 1
  for (int line = 0; line < (run.steps - LAG) * Result::LINES; ++line) {
#pragma unroll 1
    for (int index = threadIdx.x; index < Result::COLUMNS * CHANNELS; index += THREADS) {
      int down = run.first * Result::LINES + line, across = index;
      Place at = {};
      at.channel = slab * CHANNELS + split_off<CHANNELS>(across);
      across += run.tile * Result::COLUMNS;
      at.column = split_off(across, sheet.column_period);
      at.row = split_off(down, sheet.row_period);
      at.image = down * sheet.across + across;
      if (across < sheet.across) args.recompute.if_nan(at);
    }
  }
}

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  int index = blockIdx.x;
  const int slab = split_off(index, args.runs.slabs), lane = lane_index();
  const Run run = args.runs[index];
  const Task task = Task::own();
  const Pieces<Source> source_pieces(args.source, slab, run.tile);
  const Pieces<Result> result_pieces(args.result, slab, run.tile);
  char* sources = shared_memory();
  char* results = sources + STAGES * Source::BYTES;
  char* filters = sources + FILTER_START;  // In slots that are first written after the first step's barrier.

  Cursor source_row(args.source, (run.first - LAG) * Source::LINES);
  Cursor result_row(args.result, run.first * Result::LINES), side_row = result_row;
  unsigned real_steps = 0;  // Bit 0 is for the step at hand. A gap needs no products.
  const auto fetch = [&](int step, int source_slot, int result_slot) {
    real_steps >>= 1;
    if (step < run.steps) {
      real_steps |= source_pieces.fetch(sources + source_slot, args.source, args.source.data, source_row) << AHEAD;
      if (HAS_SIDE && step >= LAG) result_pieces.fetch(results + result_slot, args.result, args.epilogue.side, side_row);
    }
    end_batch();
  };

  take_turn();
  fetch_filters(filters, args.filter, slab, args.filter_pieces);
  end_batch();
#pragma unroll 1
  for (int step = 0; step < AHEAD; ++step) fetch(step, step * Source::BYTES, step * Result::BYTES);

  float starts[OCTETS][2];
  Terms terms[OCTETS][2];
#pragma unroll
  for (int i = 0; i < 2 * OCTETS; ++i) {
    const int channel = slab * BUNDLES * Result::WIDTH + task.first_result() + i / 2 * 8 + lane % 4 * 2 + i % 2;
    starts[i / 2][i % 2] = args.epilogue.start(channel, channel < args.result.channels);
    terms[i / 2][i % 2] = args.epilogue.rest(channel, channel < args.result.channels);
  }

  wait_for_batches<AHEAD>();
  __syncthreads();
  Weights weights;
#pragma unroll
  for (int i = 0; i < ROW_TAPS * PAIRS * OCTETS; ++i) {
    const int row = i / OCTETS / PAIRS, pair = i / OCTETS % PAIRS, octet = i % OCTETS;
    load_weights(weights[row][pair][octet], filters, task, row, pair, octet);
  }

  const char* own_source = sources + computed_once(task.in_source() + lane % 16 * Source::PITCH);
  char* own_result = results + computed_once(task.in_result() + lane / 4 * Result::PITCH + lane % 4 * 4);
  Sums sums = {};
  RunStatistics statistics(args.result, run, task);
  bool saw_nan = false;
  int source_slot = 0, last_source_slot = AHEAD * Source::BYTES;
  int result_slot = 0, last_result_slot = 0, side_slot = AHEAD * Result::BYTES;
#pragma unroll 1
  for (int step = 0;; ++step) {
    wait_for_batches<AHEAD - 1>();
    __syncthreads();  // This step's source has landed, and all warps are done with the last step.
    fetch(step + AHEAD, last_source_slot, side_slot);
    if (step > LAG) result_pieces.store(results + last_result_slot, args.result, result_row);
    if (step == run.steps) break;

    Rounded rounded;
    if (real_steps & 1) {
      grow_older(sums, starts);
      add_products(sums, own_source + source_slot, weights);
      finish_oldest(own_result + result_slot, sums, terms, saw_nan, rounded);
    } else {
      grow_older(sums, starts);
      finish_oldest(own_result + result_slot, sums, terms, saw_nan, rounded);
    }
    if constexpr (HAS_STATISTICS) statistics.add(rounded, args.result, result_row, step - LAG);

    last_source_slot = source_slot, last_result_slot = result_slot;
    source_slot = next_slot<STAGES, Source::BYTES>(source_slot);
    result_slot = next_slot<RESULT_SLOTS, Result::BYTES>(result_slot);
    side_slot = next_slot<RESULT_SLOTS, Result::BYTES>(side_slot);
  }
  if (RECOMPUTES && __syncthreads_or(saw_nan)) {
    recompute_run(args, slab, run);
    if constexpr (HAS_STATISTICS) statistics.read_again(args.result, slab, run, task);
  }
  if constexpr (HAS_STATISTICS) statistics.write(args.parts, slab, index, task);
}
