// The sum of each channel of a tensor: a bias's gradient. Sums are float32, in a fixed order.
//
//     sums[c] = sum of source[i] over all i with i / plane % channels == c
//
// Layout: the tensor is one row of 16-byte chunks, whatever its shape. A block is `lanes` columns by
// `walkers` threads that share a column's items, with whichever is contiguous in memory first.
//
//   CHANNELS_LAST  The channels repeat after `columns` chunks. An item is one chunk of such a period,
//                  and each of its elements has its own sum.
//   otherwise      A column is a channel, and an item one of the chunks that a plane touches. Planes
//                  may start anywhere in a chunk: their neighbours' elements are passed over.
//
// If several blocks share a column, or a period holds the channels more than once, the sums go to
// `parts`, and sum_splits.cu adds those.
//
// Bound: memory bandwidth. Aim for half the time of a plain copy.

#include "walkers.cuh"

struct Arguments {
  const Element* source;
  Element* sums;
  float* parts;  // Null if the sums are final.
  Divisor lanes, walkers, slabs, plane, channels, chunks_a_plane;
  int columns, items, splits, chunks, leftovers;
};

constexpr int SUMS = CHANNELS_LAST ? CHUNK : 1;  // Of one column.

struct Item {
  int chunk, place;  // `place` is that of the chunk's first element in the plane.
};

INLINE Item locate(const Arguments& args, int column, int item) {
  if constexpr (CHANNELS_LAST) return {item * args.columns + column, 0};
  const int step = split_off(item, args.chunks_a_plane);
  const int start = (item * args.columns + column) * args.plane.value;
  const int chunk = unsigned(start) / CHUNK + step;
  return {chunk, chunk * CHUNK - start};
}

INLINE void add_items(float* sums, const Arguments& args, int column, int first) {
  Vector<CHUNK> loaded[AT_ONCE];
  int places[AT_ONCE];
#pragma unroll
  for (int j = 0; j < AT_ONCE; ++j) {
    const int index = first + j * args.walkers.value;
    const Item item = locate(args, column, min(index, args.items - 1));
    const Element* address = args.source + item.chunk * static_cast<long long>(CHUNK);
    loaded[j] = Vector<CHUNK>::load(address, index < args.items && item.chunk < args.chunks);
    places[j] = item.place;
  }
#pragma unroll
  for (int j = 0; j < AT_ONCE; ++j) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      if (CHANNELS_LAST || within(places[j] + i, args.plane.value)) sums[i] += loaded[j][i];
    }
  }
}

// The elements behind the last whole chunk.
INLINE void add_leftovers(float* sums, const Arguments& args, int column) {
#pragma unroll
  for (int i = 0; i < CHUNK - 1; ++i) {
    int index = args.chunks * CHUNK + i;
    const Element* address = args.source + index;
    split_off(index, args.plane);
    const int own = CHANNELS_LAST ? args.chunks % args.columns : split_off(index, args.channels);
    sums[i] += load_float(address, i < args.leftovers && own == column);
  }
}

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  take_turn();
  int split = blockIdx.x, major = threadIdx.x;
  const int slab = split_off(split, args.slabs);
  const int minor = split_off(major, CHANNELS_LAST ? args.lanes : args.walkers);
  const int column = slab * args.lanes.value + (CHANNELS_LAST ? minor : major);
  const int walker = CHANNELS_LAST ? major : minor;
  const bool exists = column < args.columns;

  float sums[CHUNK] = {};
  const int a_round = AT_ONCE * args.walkers.value, items = exists ? args.items : 0;
#pragma unroll 1
  for (int first = split * a_round + walker; first < items; first += args.splits * a_round) {
    add_items(sums, args, column, first);
  }
  if (args.leftovers && split == 0 && walker == 0) add_leftovers(sums, args, column);
#pragma unroll
  for (int i = SUMS; i < CHUNK; ++i) sums[0] += sums[i];
  merge_walkers<SUMS>(sums, threadIdx.x, walker, args.walkers.value, CHANNELS_LAST ? args.lanes.value : 1);

  if (walker > 0 || !exists) return;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    const unsigned word = __float_as_uint(sums[i]);
    if (args.parts) store_words<4>(args.parts + ((split * args.columns + column) * SUMS + i), &word);
    else Vector<1>::of(sums + i).store(args.sums + (column * SUMS + i));
  }
}
