// Rearranges a grouped filter into the order in which grouped.cu's lanes read it.
//
// Layout: (bundle, step, octet of result channels, lane, two words). Step s multiplies chunks 2s and
// 2s + 1, and chunk i is CHUNK channels from CHUNK_CHANNEL[i] on, at filter tap CHUNK_TAP[i].
// Padding, and the places where two groups of a bundle would meet, are zero.
// Bound: one launch's latency.

#include "fragments.cuh"

struct Arguments {
  const Element* filter;
  unsigned* fragments;
  int words;
  int filter_step, channel_step, tap_step;
};

KERNEL(THREADS, 1) run(const Arguments args) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.words) return;
  int bundle = index;
  const int half = split_off<2>(bundle), word = split_off<4>(bundle);
  const int result = split_off<8 * OCTETS>(bundle);
  const int chunk = 2 * split_off<STEPS>(bundle) + half;

  float values[2] = {};
#pragma unroll
  for (int i = 0; i < PER_WORD; ++i) {
    const int source = CHUNK_CHANNEL[chunk] + word * PER_WORD + i;
    const int group = result / RESULT_WIDTH;
    const bool exists = CHUNK_TAP[chunk] >= 0 && group < BUNDLED && source / SOURCE_WIDTH == group;
    const int k = IS_FORWARD ? bundle * BUNDLED * RESULT_WIDTH + result
                             : bundle * BUNDLED * SOURCE_WIDTH + source;
    const int c = IS_FORWARD ? source % SOURCE_WIDTH : result % RESULT_WIDTH;
    const int offset = k * args.filter_step + c * args.channel_step + CHUNK_TAP[chunk] * args.tap_step;
    values[i] = load_float(args.filter + offset, exists);
  }
  const unsigned packed = operand_word(values);
  store_words<4>(args.fragments + index, &packed);
}
