// The statistics of a channels-last result, taken by READERS warps that do nothing else. They read each
// tile back from the L2 cache while the others multiply the next, so the products wait for nothing and
// give up no registers or shared memory.
//
// A set is a sample or the whole batch. A block keeps to one slab of filters, so a reading thread keeps
// one vector of channels, at every WALKERS-th point. It writes its moments out when the set changes.
// The parts of a set's channel go by the first of the set's tiles that a block had, and then by walker.

#include "moments.cuh"

static_assert(STARTS_EARLY, "otherwise loads are read-only ones, which may miss this kernel's own stores");

struct Parts {
  Part* data;
  Divisor set_points;
  int points, a_channel;
};

// Only a kernel with readers has these arguments.
template <bool HAS_READERS> struct PartsArgument { Parts parts; };
template <> struct PartsArgument<false> {};

// One round for each phase of each tile. `noticed` keeps the writers from getting two rounds ahead.
struct Handover {
  Barrier stored, noticed;

  INLINE void reset() {
    stored.reset(4 * WARPGROUPS);
    noticed.reset(READERS);
  }

  // After the warp's stores and a __syncwarp().
  INLINE void give(int& parity) {
    if (threadIdx.x % 32 == 0) {
      noticed.wait(parity ^ 1);
      stored.arrive();
    }
    __syncwarp();
    parity ^= 1;
  }

  INLINE void take(int& parity) {
    stored.wait(parity);
    __syncwarp();
    if (threadIdx.x % 32 == 0) noticed.arrive();
    parity ^= 1;
  }
};

template <int POINTS, int FILTERS, class Arguments>
INLINE void read_tiles(Handover& handover, const Arguments& args) {
  constexpr int COLUMNS = FILTERS / VECTOR, WALKERS = 32 * READERS / COLUMNS;
  const Result& result = args.result;
  const Parts& parts = args.parts;
  int walker = threadIdx.x - (128 * WARPGROUPS + 32);
  int group = blockIdx.x, groups = args.blocks, tiles = args.tiles;
  const int channel = split_off(group, args.slabs) * FILTERS + split_off<COLUMNS>(walker) * VECTOR;
  const bool has_work = walker < WALKERS && channel < result.channels;
  split_off(groups, args.slabs);
  split_off(tiles, args.slabs);

  RunningMoments<VECTOR> moments = {};
  int parity = 0, set_end = 0, part = 0;
  const auto write_out = [&] {
    if (!has_work || set_end == 0) return;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) parts.data[part + i * parts.a_channel].store(moments[i]);
  };
#pragma unroll 1
  for (int tile = group; tile < tiles; tile += groups) {
    const int first = tile * POINTS, tile_end = min(first + POINTS, parts.points);
#pragma unroll 1
    for (int from = first; from < tile_end; from = set_end) {
      if (from >= set_end) {
        write_out();
        int set = from;
        const int set_start = from - split_off(set, parts.set_points);
        part = (set * result.channels + channel) * parts.a_channel + (tile - set_start / POINTS) * WALKERS + walker;
        set_end = set_start + parts.set_points.value;
        moments = {};
      }
      const int end = has_work ? min(set_end, tile_end) : 0;
#pragma unroll 1
      for (int phase = 0; phase < result.phases(); ++phase) {
        if (from == first) handover.take(parity);
#pragma unroll 1
        for (int point = from + walker; point < end; point += READ_AT_ONCE * WALKERS) {
          Vector<VECTOR> vectors[READ_AT_ONCE];
          bool exists[READ_AT_ONCE];
#pragma unroll
          for (int j = 0; j < READ_AT_ONCE; ++j) {
            int offset;
            exists[j] = result.locate(offset, point + j * WALKERS, channel, phase) & (point + j * WALKERS < end);
            vectors[j] = Vector<VECTOR>::load(result.data + offset, exists[j]);
          }
          moments.add(vectors, exists);
        }
      }
    }
  }
  write_out();
}
