// What strips.cu computes, and the statistics of that result, which is channels-last. A filter
// of one tap may have a prologue too.
//
// Layout: a block takes every `workers`-th tile of one set, and loads the next source while it
// stores a result. A thread stores the same VECTOR of channels at every WALKERS-th point, and adds
// up what it stores. Between tiles its moments wait in shared memory, because the products need all
// the registers.
//
// Bound: as strips.cu, with 4 more instructions for each result.

#include "block_moments.cuh"
#include "box.cuh"
#include "epilogue.cuh"
#include "box_prologue.cuh"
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
  BlockParts parts;
  int set_tiles;
  AffineTable affine;
};

constexpr int VECTOR = Result::VECTOR, COLUMNS = Result::SLOTS / VECTOR, WALKERS = THREADS / COLUMNS;
constexpr int PLACES = Result::Images::SIZE * Result::Depth::SIZE * Result::Rows::SIZE * Result::Columns::SIZE;
using Sums = ShiftedSums<VECTOR>;
static_assert(VECTOR % 2 == 0 && WALKERS > 0);

// A thread's share of the result's box. If its slots are padding, its channel is beyond the last.
struct Share {
  int walker, column, channel;

  INLINE Share(int slab, int channels) : walker(threadIdx.x) {
    int bundle = VECTOR * (column = split_off<COLUMNS>(walker));
    const int in_bundle = split_off<Result::PADDED>(bundle);
    channel = in_bundle < Result::WIDTH ? (slab * BUNDLES + bundle) * Result::WIDTH + in_bundle : channels;
  }
};

INLINE float& saved(int word) {
  return reinterpret_cast<float*>(shared_memory() + Source::BYTES + Result::BYTES)[word * THREADS + threadIdx.x];
}

INLINE void save(const Sums& sums) {
  saved(2 * VECTOR) = sums.count;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) saved(2 * i) = sums[i].mean, saved(2 * i + 1) = sums[i].squares;
}

INLINE Sums restore() {
  Sums sums = {saved(2 * VECTOR)};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) sums.pivot[i] = saved(2 * i), sums.squares[i] = saved(2 * i + 1);
  return sums;
}

// Not store_box(): with the channel fixed, an address takes a third of the instructions.
INLINE Sums store_and_add(const char* box, const View& view, const Place& tile, bool is_first) {
  constexpr int BYTES = Vector<VECTOR>::BYTES, PITCH = Result::Columns::BYTES;
  const Share share(tile.channel, view.size.channel);
  const char* own = box + share.column * BYTES;
  Sums sums = {};
  Vector<VECTOR> vector;
  if (is_first) {  // A tile's first place always lies in the tensor.
    load_shared<BYTES>(vector.words, own);
    sums.start_at(vector);
  } else {
    sums = restore();
  }
  if (share.walker >= WALKERS || share.channel >= view.size.channel) return sums;

  const Place first = {tile.image * Result::Images::SIZE, share.channel, tile.depth * Result::Depth::SIZE,
                       tile.row * Result::Rows::SIZE, tile.column * Result::Columns::SIZE};
  Element* start = const_cast<Element*>(as_base(address_of(view, first)));
#pragma unroll 2
  for (int place = share.walker; place < PLACES; place += WALKERS) {
    reload_shared<BYTES>(vector.words, own + place * PITCH);  // Or it would wait behind the branch.
    int slower = place;
    unsigned offset = 0;
    bool exists = true;
    const auto along = [&](int size, int index, int left, int step) {
      if (size > 1) offset += unsigned(index) * step, exists &= index < left;
    };
#define ALONG(Axis, axis) \
  along(Result::Axis::SIZE, split_off<Result::Axis::SIZE>(slower), view.size.axis - first.axis, view.step.axis)
    ALONG(Columns, column), ALONG(Rows, row), ALONG(Depth, depth), ALONG(Images, image);
#undef ALONG
    if (!exists) continue;
    vector.store(start + offset);
    sums.add(vector);
  }
  return sums;
}

// A NaN among the elements makes their sum one.
INLINE bool may_hold_nan(const Sums& sums) {
  bool found = false;
#pragma unroll
  for (int i = 0; i < VECTOR; i += 2) found |= has_nan(sums.sums[i], sums.sums[i + 1]);
  return found;
}

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  take_turn();
  int set = blockIdx.x;
  const int slab = split_off(set, args.slabs), worker = split_off(set, args.parts.workers);
  const int first = set * args.set_tiles + worker, end = (set + 1) * args.set_tiles;
  const auto tile_at = [&](int index, int channel) {
    Place tile = args.tiling[index];
    tile.channel = channel;
    return tile;
  };

  char* source = shared_memory();
  char* result = source + Source::BYTES;
  // The round before the first tile only loads.
#pragma unroll 1
  for (int index = first - args.parts.workers.value; index < end; index += args.parts.workers.value) {
    if (index >= first) {
      if constexpr (HAS_SIDE) {
        __syncthreads();
        load_box<Result>(result, args.epilogue.side_view(args.result), tile_at(index, slab));
      }
      const BoxPrologue prologue(args.affine, tile_at(index, 0), args.source.size.channel);
      finish_copies();
      __syncthreads();
      prologue.apply(source);
      compute_box(result, source, args, slab);
      __syncthreads();
    }
    if (const int next = index + args.parts.workers.value; next < end) {
      load_box<Source>(source, args.source, tile_at(next, SHARE_SOURCE ? 0 : slab));
    }
    if (index < first) continue;

    const Place tile = tile_at(index, slab);
    Sums sums = store_and_add(result, args.result, tile, index == first);
    if (RECOMPUTES && __syncthreads_or(may_hold_nan(sums))) {
      recompute_box<Result>(args.recompute, tile);
      __syncthreads();
      load_box<Result>(result, args.result, tile);
      finish_copies();
      __syncthreads();
      sums = store_and_add(result, args.result, tile, index == first);
    }
    save(sums);
  }

  const Share share(slab, args.parts.channels);
  const auto channel = [&](int i) { return share.channel + i; };
  args.parts.write<COLUMNS, WALKERS>(restore(), share.walker, share.column, set, worker, channel);
}
