// Forward and backward-input on tensor cores, where one box holds all the channels of a sum:
// narrow groups, thin layers, and dense layers of few channels. The maths is in strip.cuh.
//
// Layout: a block loads its box of the source once, for all taps. Its warps take strips in turn,
// and results leave through a second box. Where groups share a product, the block RECOMPUTES its
// results that are NaN.
//
// Bound: memory bandwidth, with shared memory's close behind.

#include "box.cuh"
#include "epilogue.cuh"
#include "fragments.cuh"
#include "recompute.cuh"
#include "strip.cuh"

struct Arguments {
  View source, result;
  const unsigned* fragments;
  Epilogue epilogue;
  Tiling tiling;
  Divisor slabs;
  Recompute recompute;
};

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  take_turn();
  int index = blockIdx.x;
  const int slab = split_off(index, args.slabs);
  Place tile = args.tiling[index];

  char* source = shared_memory();
  char* result = source + Source::BYTES;
  tile.channel = SHARE_SOURCE ? 0 : slab;
  load_box<Source>(source, args.source, tile);
  tile.channel = slab;
  if constexpr (HAS_SIDE) load_box<Result>(result, args.epilogue.side_view(args.result), tile);
  finish_copies();
  __syncthreads();

  compute_box(result, source, args, slab);
  __syncthreads();
  const bool saw_nan = store_box<Result, RECOMPUTES>(result, args.result, tile);
  if (RECOMPUTES && __syncthreads_or(saw_nan)) recompute_box<Result>(args.recompute, tile);
}
