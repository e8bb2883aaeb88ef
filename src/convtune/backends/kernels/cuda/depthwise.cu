// Depthwise convolution in registers: forward and backward-input.
//
//   result[n, k, p] = epilogue(sum over m < SUMMED, r of prologue(source)[n, c, joined(p, r)] * w[f, r])
//   with f = k * SUMMED + m and c = f / SHARED
//
// A channel multiplier is SHARED in the forward direction and SUMMED in the backward one. Sums are
// float32, rounded once at the store. They hold up to 1024 products of int8 exactly.
//
// Layout: channels-last, a thread has VECTOR channels, neighbouring threads have neighbouring
// channels, and a block keeps its slab of the filter in shared memory. Channels-first, neighbouring
// threads have neighbouring tiles and run on into the next plane, so small planes fill a block too.
// Each source row is loaded once for a tile, and halos between tiles come from the L1 cache.
//
// Statistics, in channels-last only: a set is a sample or the whole batch, and a block stays within
// one. Its threads' moments meet in shared memory, and statistics.cu merges the blocks' parts.
//
// Bound: memory bandwidth up to about 5x5, then the float32 rate.

#include "epilogue.cuh"
#include "moments.cuh"
#include "register_tile.cuh"

struct Statistics {
  Part* parts;
  Divisor set_blocks;  // Of one slab.
  int set_tiles;
};

struct Arguments {
  View source, result;
  const Element* filter;
  Epilogue epilogue;
  Tiling tiling;
  Divisor lanes, slabs;
  int slots, rounds;
  AffineTable affine;
  Statistics statistics;
};

constexpr int FILTER_ROW = Columns::TAPS * VECTOR;

// As float32, ordered (summed channel, tap, channel).
INLINE void stage_filter(const Arguments& args, int first_channel) {
  float* staged = reinterpret_cast<float*>(shared_memory());
  const int channels = min(args.lanes.value * VECTOR, args.result.size.channel - first_channel);
  const Element* filter = args.filter + first_channel * SUMMED * TAPS;
#pragma unroll 4
  for (int index = threadIdx.x; index < channels * SUMMED * TAPS; index += blockDim.x) {
    int channel = index;
    const int tap = split_off<SUMMED * TAPS>(channel);
    staged[tap * FILTER_PITCH + channel] = load_float(filter + index);
  }
  __syncthreads();
}

// `tap` counts from the first of this result channel's taps.
INLINE void load_filter_row(float* row, const Arguments& args, int channel, int lane, int tap) {
#pragma unroll
  for (int s = 0; s < Columns::TAPS; ++s) {
    if constexpr (CHANNELS_LAST) {
      constexpr int AT_ONCE = VECTOR < 4 ? VECTOR : 4;
#pragma unroll
      for (int v = 0; v < VECTOR; v += AT_ONCE) {
        const char* address = shared_memory() + 4 * ((tap + s) * FILTER_PITCH + lane * VECTOR + v);
        unsigned words[AT_ONCE];
        if constexpr (KEEPS_FILTER) load_shared<4 * AT_ONCE>(words, address);
        else reload_shared<4 * AT_ONCE>(words, address);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) row[s * VECTOR + v + i] = __uint_as_float(words[i]);
      }
    } else {
      row[s] = load_float(args.filter + (channel * SUMMED * TAPS + tap) + s);
    }
  }
}

INLINE void add_plane(ResultTile& sums, const Arguments& args, const Place& source, int channel,
                      int lane, int first_tap) {
  const Affine affine(args.affine, source.image, source.channel);
  float filter[KEEPS_FILTER ? Rows::TAPS : 1][FILTER_ROW];
  if constexpr (KEEPS_FILTER) {
#pragma unroll
    for (int r = 0; r < Rows::TAPS; ++r) {
      load_filter_row(filter[r], args, channel, lane, first_tap + r * Columns::TAPS);
    }
  }
#pragma unroll
  for (int i = 0; i < SOURCE_ROWS; ++i) {
    SourceRow row;
    load_row(row, args.source, source, i, [&](int place, bool exists) {
      row[place] = affine(row[place], place % VECTOR, exists);
    });
#pragma unroll
    for (int p = 0; p < Rows::TILE; ++p) {
      const int r = ROW_TAP[i * Rows::TILE + p];
      if (r < 0) continue;
      float* weights = filter[KEEPS_FILTER ? r : 0];
      if constexpr (!KEEPS_FILTER) {
        load_filter_row(weights, args, channel, lane, first_tap + r * Columns::TAPS);
      }
      for_each_product([&](int q, int s, int place) { sums[p][q] += row[place] * weights[s]; });
    }
  }
}

// In two passes, so that no load of the side input has to wait behind a store.
INLINE void store_tile(ResultTile& sums, RunningMoments<VECTOR>& moments, const Arguments& args,
                       const Place& first) {
  constexpr int COUNT = RESULT_RUN * VECTOR, RUNS = Rows::TILE * Columns::TILE / RESULT_RUN;
  Terms terms[VECTOR];
#pragma unroll
  for (int v = 0; v < VECTOR; ++v) terms[v] = args.epilogue.rest(first.channel + v);
  const View sides = args.epilogue.side_view(args.result);
  for_each_run(sums, sides, first, [&](float* values, Element* address, bool exists) {
    float side[COUNT] = {};
    if constexpr (HAS_SIDE) load_floats<COUNT>(side, address, exists);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = terms[i % VECTOR].before_activation(values[i], side[i]);
  });
  if constexpr (HAS_STATISTICS) {
    Vector<COUNT> stored[RUNS];
    bool is_stored[RUNS];
    int run = 0;
    for_each_run(sums, args.result, first, [&](float* values, Element* address, bool exists) {
      stored[run] = activated<COUNT>(values);
      if (exists) stored[run].store(address);
      is_stored[run++] = exists;
    });
    moments.add(stored, is_stored);
  } else {
    for_each_run(sums, args.result, first, [](float* values, Element* address, bool exists) {
      if (exists) activated<COUNT>(values).store(address);
    });
  }
}

// A thread for each channel merges the slots' moments, in their order.
INLINE void store_parts(const RunningMoments<VECTOR>& moments, const Arguments& args, int set, int block,
                        int first_channel) {
  Moments* met = reinterpret_cast<Moments*>(shared_memory() + 4 * SUMMED * TAPS * FILTER_PITCH);
#pragma unroll
  for (int v = 0; v < VECTOR; ++v) met[threadIdx.x * VECTOR + v] = moments[v];
  __syncthreads();

  const int width = args.lanes.value * VECTOR, channels = args.result.size.channel;
#pragma unroll 1
  for (int own = threadIdx.x; own < min(width, channels - first_channel); own += blockDim.x) {
    Moments total = met[own];
#pragma unroll 1
    for (int slot = 1; slot < args.slots; ++slot) total.merge(met[slot * width + own]);
    const int entry = set * channels + first_channel + own;
    args.statistics.parts[entry * args.statistics.set_blocks.value + block].store(total);
  }
}

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  take_turn();
  int slot = threadIdx.x, block = blockIdx.x, lane = 0, first_channel = 0, own_channel = 0;
  if constexpr (CHANNELS_LAST) {
    lane = split_off(slot, args.lanes);
    first_channel = split_off(block, args.slabs) * args.lanes.value * VECTOR;
    stage_filter(args, first_channel);
    own_channel = first_channel + lane * VECTOR;
    if (!HAS_STATISTICS && own_channel >= args.result.size.channel) return;
  }
  int set = 0, set_tiles = 0;
  if constexpr (HAS_STATISTICS) {
    set = block;
    block = split_off(set, args.statistics.set_blocks);
    if (own_channel < args.result.size.channel) set_tiles = args.statistics.set_tiles;
  }
  RunningMoments<VECTOR> moments = {};

#pragma unroll 1
  for (int round = 0; round < args.rounds; ++round) {
    const int index = (block * args.rounds + round) * args.slots + slot;
    if (index >= (HAS_STATISTICS ? set_tiles : args.tiling.count)) break;
    Place result = first_result(args.tiling[set * set_tiles + index]);
    if constexpr (CHANNELS_LAST) result.channel = own_channel;

    ResultTile sums;
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      const float start = args.epilogue.start(result.channel + v);
#pragma unroll
      for (int i = 0; i < Rows::TILE * Columns::TILE; ++i) {
        sums[i / Columns::TILE][i % Columns::TILE * VECTOR + v] = start;
      }
    }

#pragma unroll 1
    for (int plane = 0; plane < SUMMED * Depth::TAPS; ++plane) {
      Place source;
      if (!first_source(source, args.source, result, plane % Depth::TAPS)) continue;
      source.channel = (result.channel * SUMMED + plane / Depth::TAPS) / SHARED;
      add_plane(sums, args, source, result.channel, lane, plane * PLANE_TAPS);
    }

    store_tile(sums, moments, args, result);
  }
  if constexpr (HAS_STATISTICS) store_parts(moments, args, set, block, first_channel);
}
