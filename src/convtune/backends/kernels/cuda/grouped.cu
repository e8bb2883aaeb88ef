// Narrow groups on tensor cores: forward and backward-input.
//
//   result[point, k] = bias[k] + sum over tap, c of source[joined(point, tap), c] * w[k, c, tap]
//
// within each bundle: one group, or several of under 8 channels with a block-diagonal filter. A
// strided backward pass has one phase for each remainder of the stride, each with its own taps.
//
// Layout: a block loads its box of the source once, channels innermost whatever the tensor's
// layout, and every tap reads it at the byte offset CHUNK_OFFSET. A warp multiplies STRIP x 16
// points by one bundle's filter. Results leave through a second box.
//
// Bound: memory bandwidth, with shared memory's close behind.

#include "box.cuh"
#include "fragments.cuh"

struct Arguments {
  View source, result;
  const unsigned* fragments;
  const Element* bias;
  Tiling tiling;
  Divisor slabs;
};

constexpr int BUNDLES = Result::SLOTS / Result::PADDED;
constexpr int OCTETS = Result::PADDED / 8;
constexpr int STRIPS = (POINTS + 16 * STRIP - 1) / (16 * STRIP);
constexpr int BUNDLE_WORDS = STEPS * OCTETS * 64;

KERNEL(THREADS, MIN_BLOCKS) run(const Arguments args) {
  int index = blockIdx.x;
  const int slab = split_off(index, args.slabs);
  Place tile = args.tiling[index];
  tile.channel = slab;

  char* source = shared_memory();
  char* result = source + Source::BYTES;
  char* staged = result + Result::BYTES;
  const unsigned* fragments = args.fragments + slab * BUNDLES * BUNDLE_WORDS;
  if constexpr (STAGES_FILTER) {
    for (int i = threadIdx.x; i < BUNDLES * BUNDLE_WORDS / 4; i += THREADS) {
      start_copy<16>(staged + 16 * i, fragments + 4 * i, true);
    }
  }
  load_box<Source>(source, args.source, tile);
  finish_copies();
  __syncthreads();

  const int lane = lane_index();
#pragma unroll 1
  for (int task = warp_index(); task < BUNDLES * STRIPS; task += WARPS) {
    const int bundle = task / STRIPS, first_point = task % STRIPS * STRIP * 16;
    const char* rows[STRIP];
#pragma unroll
    for (int m = 0; m < STRIP; ++m) {
      const int point = min(first_point + 16 * m + lane % 16, POINTS - 1);
      rows[m] = source + offset_of_point<Source>(point) + bundle * Source::PADDED * ELEMENT_BYTES;
    }
    float bias[2 * OCTETS];
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int k = i / 2 * 8 + lane % 4 * 2 + i % 2;
      bias[i] = load_float(args.bias + (slab * BUNDLES + bundle) * Result::WIDTH + k,
                           args.bias != nullptr && k < Result::WIDTH);
    }

#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase) {
      float sums[STRIP][OCTETS][4];
#pragma unroll
      for (int i = 0; i < STRIP * OCTETS * 4; ++i) {
        sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] = bias[i / 4 % OCTETS * 2 + i % 2];
      }
#pragma unroll UNROLLED_STEPS
      for (int step = PHASE_START[phase]; step < PHASE_START[phase + 1]; ++step) {
        unsigned filter[OCTETS][2];
#pragma unroll
        for (int n = 0; n < OCTETS; ++n) {
          const int word = bundle * BUNDLE_WORDS + 2 * lane + (step * OCTETS + n) * 64;
          if constexpr (STAGES_FILTER) load_shared<8>(filter[n], staged + 4 * word);
          else load_global<8>(filter[n], fragments + word, true);
        }
        const int offset = lane < 16 ? CHUNK_OFFSET[2 * step] : CHUNK_OFFSET[2 * step + 1];
#pragma unroll
        for (int m = 0; m < STRIP; ++m) {
          unsigned points[4];
          load_rows(points, rows[m] + offset);
#pragma unroll
          for (int n = 0; n < OCTETS; ++n) multiply(sums[m][n], points, filter[n]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2 * STRIP; ++half) {
        const int point = first_point + 8 * half + lane / 4;
        if (point >= POINTS) continue;
        char* to = result + offset_of_point<Result>(point) + PHASE_OFFSET[phase] +
                   (bundle * Result::PADDED + lane % 4 * 2) * ELEMENT_BYTES;
#pragma unroll
        for (int n = 0; n < OCTETS; ++n) {
          Vector<2>::of(sums[half / 2][n] + half % 2 * 2).store(to + n * 8 * ELEMENT_BYTES);
        }
      }
    }
  }
  __syncthreads();
  store_box<Result>(result, args.result, tile);
}
