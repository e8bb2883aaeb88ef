// Depthwise convolution in registers: the filter's gradient, and the bias's in the same pass.
//
//   dw[k, r] = sum over n, p of dy[n, k, p] * prologue(x)[n, k / SHARED, joined(p, r)]
//
// Layout: a thread keeps one depth tap's plane of dw for its channels, and walks over tiles of dy.
// A block is `lanes` channels by `slots` walkers, with whichever is contiguous in memory first.
// Its walkers' sums meet in shared memory, in a fixed order.
//
// Neighbouring tiles share the halo of x, and would each run the prologue on it. So a kernel may be
// MIRRORED: its tiles, the "result", are then those of x, and the "source" with its halo is dy.
// Zeros that stand for no element of dy are left out of the sums, unless it PADS_DY.
//
// Bound: memory bandwidth up to about 5x5, then the float32 rate.

#include "activations.cuh"
#include "gradients.cuh"
#include "register_tile.cuh"

struct Arguments {
  View source, result;
  Gradients gradients;
  Tiling tiling;
  Divisor lanes, slots, slabs;
  int splits;
  AffineTable affine;
};

constexpr int SUMS = PLANE_TAPS + 1;  // The last one is the bias's.

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  int split = blockIdx.x;
  const int depth_tap = split_off<Depth::TAPS>(split);
  const int first_channel = split_off(split, args.slabs) * args.lanes.value * VECTOR;
  int major = threadIdx.x;
  const int minor = split_off(major, CHANNELS_LAST ? args.lanes : args.slots);
  const int channel = first_channel + (CHANNELS_LAST ? minor : major) * VECTOR;
  const int slots = args.slots.value, slot = CHANNELS_LAST ? major : minor;
  const int tiles = channel < args.result.size.channel ? args.tiling.count : 0;

  float sums[SUMS * VECTOR] = {};
#pragma unroll 1
  for (int index = split * slots + slot; index < tiles; index += args.splits * slots) {
    Place result = first_result(args.tiling[index]), source;
    result.channel = channel;
    const Affine affine(args.affine, result.image, channel / SHARED);
    ResultTile tile;
    for_each_run(tile, args.result, result, [&](float* values, Element* address, bool exists) {
      load_floats<RESULT_RUN * VECTOR>(values, address, exists);
      if constexpr (MIRRORED) {
#pragma unroll
        for (int i = 0; i < RESULT_RUN * VECTOR; ++i) values[i] = affine(values[i], i % VECTOR, exists);
      }
    });
    if (first_source(source, args.source, result, depth_tap)) {
      source.channel = channel / SHARED;
#pragma unroll
      for (int i = 0; i < SOURCE_ROWS; ++i) {
        SourceRow row;
        bool has_source[ROW_LENGTH * VECTOR];
        load_row(row, args.source, source, i, [&](int place, bool exists) {
          has_source[place] = exists;
          if constexpr (!MIRRORED) row[place] = affine(row[place], place % VECTOR, exists);
        });
#pragma unroll
        for (int p = 0; p < Rows::TILE; ++p) {
          const int r = ROW_TAP[i * Rows::TILE + p];
          if (r < 0) continue;
          for_each_product([&](int q, int s, int place) {
            const bool has_dy = MIRRORED ? has_source[place] : has_result(args.result, result, p, q / VECTOR);
            if (PADS_DY || has_dy) sums[r * Columns::TAPS * VECTOR + s] += row[place] * tile[p][q];
          });
        }
      }
    }
    if constexpr (HAS_BIAS) {
#pragma unroll
      for (int i = 0; i < Rows::TILE * Columns::TILE * VECTOR; ++i) {
        constexpr int ROW = Columns::TILE * VECTOR;
        sums[PLANE_TAPS * VECTOR + i % VECTOR] += tile[i / ROW][i % ROW];
      }
    }
  }

  constexpr int PITCH = THREADS + 1;
  float* met = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int i = 0; i < SUMS * VECTOR; ++i) met[i * PITCH + threadIdx.x] = sums[i];
  __syncthreads();

  const int lanes = args.lanes.value;
  for (int index = threadIdx.x; index < lanes * VECTOR * SUMS; index += blockDim.x) {
    int lane = index;
    const int tap = split_off<SUMS>(lane);
    const int k = first_channel + lane;
    const int v = split_off<VECTOR>(lane);
    if (k >= args.result.size.channel) break;
    if (tap == PLANE_TAPS && !(HAS_BIAS && depth_tap == 0)) continue;
    const float* walkers = met + (tap * VECTOR + v) * PITCH + lane * (CHANNELS_LAST ? 1 : slots);
    float sum = 0;
#pragma unroll 8
    for (int walker = 0; walker < slots; ++walker) sum += walkers[walker * (CHANNELS_LAST ? lanes : 1)];
    const int place = k * TAPS + depth_tap * PLANE_TAPS + tap;
    args.gradients.put(split, tap == PLANE_TAPS ? args.gradients.filter_count + k : place, sum);
  }
}
