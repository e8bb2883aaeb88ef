// Forward and backward-input on Hopper's warpgroup products, for layers of one group.
//
//   result[point, k] = epilogue(sum over tap, c of source[joined(point, tap), c] * w[k, tap, c])
//
// Layout: the source and the filter have channels innermost; the result has either layout. One
// thread has the copy engine fill a ring of STAGES, each with ROW_BYTES of channels for one step's
// taps, and the warpgroups multiply them. Points are the product's 64-row side or its other one,
// whose WIDTH is any multiple of 8, so that the tiles can be made to fill the GPU evenly.
//
// SHIFTS neighbouring taps of a row share one copy of the points, each reading it SHIFT_ROWS further
// on. The grid is then wider than the result by that halo. A strided backward pass has one phase for
// each remainder of the stride, each with its own steps.
//
// With KEPT_BYTES, a block keeps to one slab of filters. It copies them once, and the ring holds only
// points. Such a block may also roll along the outermost axis: its tile then lies in one plane, and
// each phase moves it to the next. The PLANES taps of that axis lie side by side in one wide product,
// which adds a plane of the source to every plane of the result that it reaches. The oldest of those
// is then complete, and the others move up.
//
// Blocks that keep their filters have short sums, so storing is much of their work. With `overlaps`,
// half of their warpgroups lead by a stage, and each half stores while the other multiplies.
//
// Bound: the tensor cores for large tiles, and the L2 cache's bandwidth for small ones. Products
// narrower than 64 wait for shared memory, which is what rolling avoids.

#include "patches.cuh"
#include "readers.cuh"
#include "ring.cuh"

struct Walk {
  Divisor grid;
  int stride, start;
};

struct Arguments : PartsArgument<(READERS > 0)> {
  Result result;
  Epilogue epilogue;
  Walk walks[RANK];
  Divisor slabs;
  int tiles, blocks, passes, overlaps;
};

constexpr int STEPS = PHASE_START[PHASES];
constexpr int LEFT = 64 * WARPGROUPS * REPEATS;
constexpr int POINTS = POINTS_LEFT ? LEFT : WIDTH, FILTERS = POINTS_LEFT ? WIDTH : LEFT;
constexpr bool KEEPS_FILTER = KEPT_BYTES > 0;
constexpr int LEADERS = KEEPS_FILTER ? WARPGROUPS / 2 : 0;
constexpr int STAGE_BYTES = POINT_BYTES + (KEEPS_FILTER ? 0 : SHIFTS * FILTER_BYTES);
constexpr int COPIED_POINT_BYTES = (POINTS + (SHIFTS - 1) * SHIFT_ROWS) * ROW_BYTES;
constexpr int COPIED_FILTER_BYTES = SHIFTS * PLANES * FILTERS * ROW_BYTES;
constexpr int PATCH_BYTES = LINES * LINE_BYTES;
constexpr int PATCHES_ACROSS = (WIDTH + PATCH - 1) / PATCH;
constexpr bool KEEPS_PATCHES = HAS_SIDE || WOVEN > 1;  // Otherwise they take turns in one buffer.

static_assert((POINTS_LEFT || !KEEPS_FILTER) && (!ROLLS || (KEEPS_FILTER && PHASES == 1)));

// A kept filter lies before this.
struct Shared {
  char stages[STAGES][STAGE_BYTES];
  char patches[4 * WARPGROUPS][KEEPS_PATCHES ? REPEATS * PATCHES_ACROSS : 1][PATCH_BYTES];
  WarpTerms terms[4 * WARPGROUPS];
  Barrier filled[STAGES], emptied[STAGES];
  Handover handover;    // It has memory only with readers or a kept filter,
  Barrier led[STAGES];  // and these only with a kept filter.
};

// The filters of one pass of one step.
INLINE char* kept_filters(int index) { return shared_memory() + index * SHIFTS * FILTER_BYTES; }

INLINE void fill_stages(Shared& shared, const Arguments& args, const TensorMap& source,
                        const TensorMap& filter) {
  Ring ring;
  bool copies_filter = true;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < args.tiles; tile += args.blocks) {
    int point = tile, at[RANK + 1];
    const int first_filter = split_off(point, args.slabs) * FILTERS;
    point *= POINTS;
    const Segment segment = args.result.split_off_segment(point);
#pragma unroll
    for (int i = 0; i < RANK; ++i) {
      at[i] = split_off(point, args.walks[i].grid) * args.walks[i].stride + args.walks[i].start;
    }
    at[RANK] = ROLLS ? segment.image : point;
#pragma unroll 1
    for (int plane = 0; plane < (ROLLS ? args.result.phases() + PLANES - 1 : 1); ++plane) {
      // A copy starts within the grid. Planes that no window reaches feed no sum that is stored.
      const Walk& outermost = args.walks[RANK - 1];
      const int wanted = segment.first_plane + plane, place = min(wanted, outermost.grid.value - 1);
      if constexpr (ROLLS) at[RANK - 1] = place + outermost.start;
#pragma unroll(STEPS <= 32 ? STEPS : 1)  // Unrolled, the tables cost no trip to memory.
      for (int step = 0; step < STEPS; ++step) {
        int by[RANK];
#pragma unroll
        for (int i = 0; i < RANK; ++i) by[i] = STEP_OFFSET[step * RANK + i];
        if constexpr (ROLLS) by[RANK - 1] = min(wanted - place, PLANES - 1);
        const int tap = STEP_TAP[step];
#pragma unroll 1
        for (int pass = 0; pass < args.passes; ++pass, ring.advance()) {
          const int channel = pass * (ROW_BYTES / ELEMENT_BYTES);
          char* stage = shared.stages[ring.stage];
          Barrier& filled = shared.filled[ring.stage];
          shared.emptied[ring.stage].wait(ring.parity ^ 1);
          filled.arrive_and_expect(COPIED_POINT_BYTES + copies_filter * COPIED_FILTER_BYTES);
          start_points_copy<RANK>(stage, source, filled, channel, at, by);
          if (!copies_filter) continue;
          char* filters = KEEPS_FILTER ? kept_filters(step * args.passes + pass) : stage + POINT_BYTES;
#pragma unroll
          for (int i = 0; i < SHIFTS * PLANES; ++i) {
            const int shift = i / PLANES, age = PLANES - 1 - i % PLANES;
            start_tile_copy(filters + shift * FILTER_BYTES + i % PLANES * FILTERS * ROW_BYTES, filter, filled,
                            channel, tap + shift * SHIFT_TAPS + age * PLANE_TAPS, first_filter);
          }
        }
      }
      copies_filter = !KEEPS_FILTER;
    }
  }
}

constexpr int SUMS = PLANES * WIDTH / 2;
using Sums = Sum[REPEATS][SUMS];  // The oldest plane comes first.

// Adding zero makes each move an instruction. Given mere copies, ptxas may serialise the products.
INLINE void drop_oldest_plane(Sums& sums) {
#pragma unroll
  for (int r = 0; r < REPEATS; ++r) {
#pragma unroll
    for (int i = 0; i < SUMS - WIDTH / 2; ++i) sums[r][i] = sums[r][i + WIDTH / 2] + 0.0f;
  }
}

// The newest plane starts from zero. `index` counts the passes of all steps.
INLINE void multiply_stages(Sums& sums, Shared& shared, Ring& ring, int warpgroup, int index, int count,
                            bool overlaps) {
  const auto release = [&](int stage) {
    if (stage >= 0 && threadIdx.x % 32 == 0) shared.emptied[stage].arrive();
    if (LEADERS > 0 && warpgroup < LEADERS && stage >= 0 && threadIdx.x % 32 == 0) shared.led[stage].arrive();
  };
#pragma unroll
  for (int r = 0; r < REPEATS; ++r) {
#pragma unroll
    for (int i = SUMS - WIDTH / 2; i < SUMS; ++i) sums[r][i] = 0;
    pin(sums[r]);
  }
  if (LEADERS > 0 && warpgroup >= LEADERS && overlaps && count > 0) shared.led[ring.stage].wait(ring.parity);
  int previous = -1;
#pragma unroll 1
  for (; count > 0; --count, ++index, previous = ring.stage, ring.advance()) {
    const char* stage = shared.stages[ring.stage];
    const Matrix<ROW_BYTES> left(stage + warpgroup * 64 * REPEATS * ROW_BYTES);
    const Matrix<ROW_BYTES> right(KEEPS_FILTER ? kept_filters(index) : stage);
    shared.filled[ring.stage].wait(ring.parity);
    begin_products();
#pragma unroll
    for (int i = 0; i < SHIFTS * ROW_BYTES / 32; ++i) {
      const int shift = i / (ROW_BYTES / 32), along = i % (ROW_BYTES / 32) * 32;
      const int points = shift * SHIFT_ROWS * ROW_BYTES + along;
      const int filters = (KEEPS_FILTER ? 0 : POINT_BYTES) + shift * FILTER_BYTES + along;
#pragma unroll
      for (int r = 0; r < REPEATS; ++r) {
        start_product(sums[r], left, (POINTS_LEFT ? points : filters) + r * 64 * ROW_BYTES, right,
                      POINTS_LEFT ? filters : points);
      }
    }
    end_products();
    wait_for_products<1>();
    release(previous);
  }
  wait_for_products<0>();
  release(previous);
#pragma unroll
  for (int r = 0; r < REPEATS; ++r) pin(sums[r]);
}

// One warp's part of a tile.
struct Share {
  int warp, first_row, first_column;

  INLINE Share(const Arguments& args, int tile, int warp) : warp(warp) {
    const int first_filter = split_off(tile, args.slabs) * FILTERS, first_point = tile * POINTS;
    first_row = (POINTS_LEFT ? first_point : first_filter) + warp / 4 * 64 * REPEATS + warp % 4 * 16;
    first_column = POINTS_LEFT ? first_filter : first_point;
  }

  // Calls visit(patch, which of the repeats it is in, its first sum there).
  template <class Visit>
  INLINE void for_each_patch(Shared& shared, Visit visit) const {
#pragma unroll
    for (int index = 0; index < REPEATS * PATCHES_ACROSS; ++index) {
      const int r = index / PATCHES_ACROSS, column = index % PATCHES_ACROSS * PATCH;
      const Patch patch{shared.patches[warp][KEEPS_PATCHES ? index : 0], first_row + 64 * r,
                        first_column + column, min(PATCH, WIDTH - column), POINTS_LEFT ? column : 16 * r};
      visit(patch, r, column / 2);
    }
  }
};

INLINE void compute_tiles(Shared& shared, const Arguments& args, int warp) {
  Ring ring;
  int parity = 0;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < args.tiles; tile += args.blocks) {
    const Share share(args, tile, warp);
    const Element* side = args.epilogue.side;
    const auto fetch_side = [&](int phase) {
      share.for_each_patch(shared, [&](const Patch& patch, int, int) { patch.fetch_side(args.result, side, phase); });
    };
    if constexpr (HAS_SIDE && !ROLLS) {
      fetch_side(0);
      if (args.overlaps && tile + args.blocks < args.tiles) {
        Share(args, tile + args.blocks, warp).for_each_patch(shared, [&](const Patch& patch, int, int) {
          patch.for_each_vector(args.result, 0, [&](char*, int offset, bool exists) {
            if (exists) prefetch_into_l2(side + offset);
          });
        });
      }
    }
    const int first_channel = POINTS_LEFT ? share.first_column : share.first_row;
    shared.terms[warp].fetch(args.epilogue, first_channel, args.result.channels);

    Sums sums = {};
#pragma unroll 1
    for (int phase = 1 - PLANES; phase < args.result.phases(); ++phase) {
      if (HAS_SIDE && ROLLS && phase >= 0) fetch_side(phase);
      const int first = PHASES > 1 ? PHASE_START[phase] : 0;
      const int steps = PHASES > 1 ? PHASE_START[phase + 1] - first : STEPS;
      multiply_stages(sums, shared, ring, warp / 4, first * args.passes, steps * args.passes, args.overlaps);
      if constexpr (HAS_SIDE) finish_copies();
      __syncwarp();
      share.for_each_patch(shared, [&](const Patch& patch, int r, int first_sum) {
        patch.stage(sums[r] + first_sum, phase, args.epilogue, shared.terms[warp]);
        if (phase % WOVEN < WOVEN - 1) return;
        __syncwarp();
        if (!ROLLS || phase >= 0) patch.store(args.result, phase);
        __syncwarp();
      });
      if (READERS > 0 && (!ROLLS || phase >= 0)) shared.handover.give(parity);
      drop_oldest_plane(sums);
    }
  }
}

// A template, so that arguments without parts compile too.
template <class Given>
INLINE void read_if_wanted(Shared& shared, const Given& args) {
  if constexpr (READERS > 0) read_tiles<POINTS, FILTERS>(shared.handover, args);
}

KERNEL(THREADS, MIN_BLOCKS)
ENTRY(const Arguments args, GRID_CONSTANT TensorMap source, GRID_CONSTANT TensorMap filter) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory() + KEPT_BYTES);
  const int warp = uniform(threadIdx.x / 32);
  if (READERS > 0 && threadIdx.x == 0) shared.handover.reset();
  if (LEADERS > 0 && threadIdx.x < STAGES) shared.led[threadIdx.x].reset(4 * LEADERS);
  set_up_ring(shared, source, filter);
  take_turn();

  if (warp < 4 * WARPGROUPS) {
    compute_tiles(shared, args, warp);
  } else if (READERS > 0 && warp > 4 * WARPGROUPS) {
    read_if_wanted(shared, args);
  } else if (is_elected_lane()) {
    fill_stages(shared, args, source, filter);
  }
}
