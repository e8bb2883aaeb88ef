// The filter's gradient on tensor cores, and the bias's in the same pass: grouped and dense.
//
//   dw[k, tap, c] = sum over points of x[joined(point, tap), c] * dy[point, k]
//
// Layout: a block walks over tiles, and holds the boxes of x and dy with channels innermost. A warp
// keeps 2 x PAIRS octets (8 channels of x at one tap) against all of a bundle's channels of dy.
// SHARES warps divide a bundle's octets, and a long filter is divided among PORTIONS blocks too.
// In a dense problem the bundles SHARE_SOURCE, and blocks differ in their slab of x as well.
//
// Bound: memory bandwidth, with shared memory's close behind.

#include "activations.cuh"
#include "box.cuh"
#include "box_prologue.cuh"
#include "fragments.cuh"
#include "gradients.cuh"

struct Arguments {
  View source, result;
  Gradients gradients;
  Tiling tiling;
  Divisor slabs;
  int splits;
  Divisor source_slabs, group_filters;
  int group_channels;
  AffineTable affine;
};

constexpr int BUNDLES = Result::SLOTS / Result::PADDED;
constexpr int OCTETS = Result::PADDED / 8;
constexpr int OCTETS_A_TAP = Source::PADDED / 8;
constexpr int STEPS = (POINTS + POINTS_A_STEP - 1) / POINTS_A_STEP;

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  int split = blockIdx.x;
  const int portion = split_off<PORTIONS>(split), slab = split_off(split, args.slabs);
  const int source_slab = SHARE_SOURCE ? split_off(split, args.source_slabs) : slab;
  const int lane = lane_index(), bundle = warp_index() / SHARES;
  const int first_octet = (portion * SHARES + warp_index() % SHARES) * 2 * PAIRS;
  const bool sums_bias = HAS_BIAS && first_octet == 0 && (!SHARE_SOURCE || source_slab == 0);
  const int source_bundle = SHARE_SOURCE ? 0 : bundle;

  char* source = shared_memory();
  char* gradient = source + Source::BYTES;
  // The last step reads points beyond the tile.
  constexpr int FILLED = POINTS * Result::Columns::BYTES;
  clear_shared(gradient + FILLED, Result::BYTES - FILLED);

  int offsets[PAIRS][2];
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; ++i) {
    const int octet = min(first_octet + i, TAPS * OCTETS_A_TAP - 1);
    offsets[i / 2][i % 2] = TAP_OFFSET[octet / OCTETS_A_TAP] +
                            (source_bundle * Source::PADDED + octet % OCTETS_A_TAP * 8) * ELEMENT_BYTES;
  }

  float sums[PAIRS][OCTETS][4] = {}, bias_sums[OCTETS][4] = {};
#pragma unroll 1
  for (int index = split; index < args.tiling.count; index += args.splits) {
    Place tile = args.tiling[index];
    __syncthreads();
    tile.channel = source_slab;
    load_box<Source>(source, args.source, tile);
    const BoxPrologue prologue(args.affine, tile, args.source.size.channel);
    tile.channel = slab;
    load_box<Result>(gradient, args.result, tile);
    finish_copies();
    __syncthreads();
    prologue.apply(source);

#pragma unroll 2
    for (int first = 0; first < STEPS * POINTS_A_STEP; first += POINTS_A_STEP) {
      unsigned right[2 * OCTETS];
      load_right_columns<OCTETS>(right, [&](int point, int octet) {
        return gradient + (first + point) * Result::Columns::BYTES +
               (bundle * Result::PADDED + 8 * octet) * ELEMENT_BYTES;
      });
#pragma unroll
      for (int m = 0; m < PAIRS; ++m) {
        unsigned left[4];
        load_columns<2, true>(left, [&](int point, int octet) {
          return source + offset_of_point<Source>(min(first + point, POINTS - 1)) +
                 (octet ? offsets[m][1] : offsets[m][0]);
        });
#pragma unroll
        for (int n = 0; n < OCTETS; ++n) multiply(sums[m][n], left, right + 2 * n);
      }
      if (sums_bias) {
        const unsigned left[4] = {ones(), ones(), ones(), ones()};
#pragma unroll
        for (int n = 0; n < OCTETS; ++n) multiply(bias_sums[n], left, right + 2 * n);
      }
    }
  }

  const int first_channel = (source_slab * (Source::SLOTS / Source::PADDED) + source_bundle) * Source::WIDTH;
#pragma unroll
  for (int column = 0; column < 2 * OCTETS; ++column) {
    const int filter = column / 2 * 8 + lane % 4 * 2 + column % 2;
    const int k = (slab * BUNDLES + bundle) * Result::WIDTH + filter;
    if (filter >= Result::WIDTH || k >= args.result.size.channel) continue;
    int group = k;
    split_off(group, args.group_filters);
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) {
      const int tap = (first_octet + i) / OCTETS_A_TAP;
      const int slot = (first_octet + i) % OCTETS_A_TAP * 8 + lane / 4;
      const int c = first_channel + slot - group * args.group_channels;
      if (tap >= TAPS || slot >= Source::WIDTH || !within(c, args.group_channels)) continue;
      const float sum = sums[i / 2][column / 2][i % 2 * 2 + column % 2];
      args.gradients.put(split, (k * TAPS + tap) * args.group_channels + c, sum);
    }
    if (sums_bias && lane < 4) {
      args.gradients.put(split, args.gradients.filter_count + k, bias_sums[column / 2][column % 2]);
    }
  }
}
