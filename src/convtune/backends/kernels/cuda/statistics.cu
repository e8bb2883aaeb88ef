// The mean and the biased variance of each channel of a tensor, or of each channel of each sample.
//
// Layout: a set is a sample or the whole batch. A column is a channel or, with CHANNELS_LAST, COUNT
// of them, and an item is one vector of COUNT elements in it. A block is `lanes` columns by `walkers`
// threads that share their items, with whichever is contiguous in memory first. If `splits` blocks
// share a column, their moments go to `parts`, and a second launch, which MERGES, takes those as items,
// in a fixed order. It does the same for the parts that a convolution has written.
//
// Bound: memory bandwidth. Aim for half the time of a plain copy.

#include "moments.cuh"

struct Arguments {
  const Element* source;
  Part* parts;
  float *mean, *variance;
  Divisor lanes, walkers, slabs, splits, items_a_plane;
  int columns, items;
  Divisor tile_points;
  int set_points, parts_a_tile;
};

constexpr int CHANNELS = CHANNELS_LAST ? COUNT : 1;  // Of one column.

// From the end, which is what a convolution has left in the L2 cache.
INLINE void add_items(RunningMoments<CHANNELS>& moments, const Arguments& args, int set, int column, int first) {
  Vector<COUNT> loaded[AT_ONCE];
  bool exists[AT_ONCE];
#pragma unroll
  for (int j = 0; j < AT_ONCE; ++j) {
    const int item = first + j * args.walkers.value;
    int plane = (set + 1) * args.items - 1 - min(item, args.items - 1), vector = plane * args.columns + column;
    if constexpr (!CHANNELS_LAST) {
      const int place = split_off(plane, args.items_a_plane);
      vector = (plane * args.columns + column) * args.items_a_plane.value + place;
    }
    exists[j] = item < args.items;
    loaded[j] = Vector<COUNT>::load(args.source + vector * COUNT, exists[j]);
  }
  moments.add(loaded, exists);
}

INLINE void add_parts(Moments& moments, const Arguments& args, int set, int column, int first, int count) {
  const Part* parts = args.parts + (set * args.columns + column) * args.items;
  Moments loaded[AT_ONCE];
#pragma unroll
  for (int j = 0; j < AT_ONCE; ++j) {
    const int item = first + j * args.walkers.value;
    loaded[j] = parts[item].load(item < count);
  }
#pragma unroll
  for (int j = 0; j < AT_ONCE; ++j) moments.merge(loaded[j]);
}

// A set that overlaps few tiles has not filled all its room.
INLINE int parts_of(const Arguments& args, int set) {
  int first = set * args.set_points, last = first + args.set_points - 1;
  split_off(first, args.tile_points);
  split_off(last, args.tile_points);
  return min(last - first + 1, args.items / args.parts_a_tile) * args.parts_a_tile;
}

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  int set = blockIdx.x, major = threadIdx.x;
  const int slab = split_off(set, args.slabs), split = split_off(set, args.splits);
  const int minor = split_off(major, CHANNELS_LAST ? args.lanes : args.walkers);
  const int column = slab * args.lanes.value + (CHANNELS_LAST ? minor : major);
  const int walker = CHANNELS_LAST ? major : minor;
  const bool exists = column < args.columns;
  take_turn();

  Moments moments[CHANNELS] = {};
  RunningMoments<CHANNELS> running = {};
  const int a_round = AT_ONCE * args.walkers.value;
  const int items = !exists ? 0 : MERGES ? parts_of(args, set) : args.items;
#pragma unroll 1
  for (int first = split * a_round + walker; first < items; first += args.splits.value * a_round) {
    if constexpr (MERGES) add_parts(moments[0], args, set, column, first, items);
    else add_items(running, args, set, column, first);
  }
  if constexpr (!MERGES) {
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) moments[i] = running[i];
  }
  merge_walkers<CHANNELS>(moments, threadIdx.x, walker, args.walkers.value, CHANNELS_LAST ? args.lanes.value : 1);

  if (walker > 0 || !exists) return;
#pragma unroll
  for (int i = 0; i < CHANNELS; ++i) {
    const int entry = (set * args.columns + column) * CHANNELS + i;
    if (args.splits.value > 1) {
      args.parts[entry * args.splits.value + split].store(moments[i]);
    } else {
      store_float32(args.mean + entry, moments[i].mean);
      store_float32(args.variance + entry, moments[i].squares / moments[i].count);
    }
  }
}
