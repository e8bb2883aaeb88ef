// A warp's part of an implicit matrix product: STRIP x 16 points by one bundle of result channels.
//
//   result[point, k] = epilogue(sum over tap, c of source[joined(point, tap), c] * w[k, c, tap])
//
// The source's box has channels innermost whatever the tensor's layout, and every tap reads it at
// the byte offset CHUNK_OFFSET. A strided backward pass has one phase for each remainder of the
// stride, each with its own taps. The filter comes through the L1 cache, from strip_weights.cu.
//
// In a grouped problem each bundle has its own source channels. In a dense one they SHARE_SOURCE.
// A side input is loaded into the result's box, where each result then replaces its own.

constexpr int BUNDLES = Result::SLOTS / Result::PADDED;
constexpr int OCTETS = Result::PADDED / 8;
constexpr int STRIPS = (POINTS + 16 * STRIP - 1) / (16 * STRIP);
constexpr int BUNDLE_WORDS = STEPS * OCTETS * 64;

struct Strip {
  int slab, bundle, first_point, channels;
  const char* rows[STRIP];
  Sum starts[2 * OCTETS];
  Sum sums[STRIP][OCTETS][4];

  // Of the parts of a split sum, only the first may start from the bias.
  INLINE Strip(int task, const char* source, const Epilogue& epilogue, int slab, int channels,
               bool is_first = true)
      : slab(slab), bundle(task / STRIPS), first_point(task % STRIPS * STRIP * 16), channels(channels) {
    const int own = SHARE_SOURCE ? 0 : bundle * Source::PADDED * ELEMENT_BYTES;
#pragma unroll
    for (int m = 0; m < STRIP; ++m) {
      const int point = min(first_point + 16 * m + lane_index() % 16, POINTS - 1);
      rows[m] = source + offset_of_point<Source>(point) + own;
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) starts[i] = epilogue.start(channel(i), is_first && has_channel(i));
  }

  // A lane has two channels of each octet.
  INLINE static int within_bundle(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }
  INLINE int channel(int i) const { return (slab * BUNDLES + bundle) * Result::WIDTH + within_bundle(i); }
  INLINE bool has_channel(int i) const { return within_bundle(i) < Result::WIDTH && channel(i) < channels; }

  INLINE void start() {
#pragma unroll
    for (int i = 0; i < STRIP * OCTETS * 4; ++i) {
      sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] = starts[i / 4 % OCTETS * 2 + i % 2];
    }
  }

  // An odd last chunk gets half a product: zero weights for the rest would turn infinity into NaN.
  INLINE void add(int phase, const unsigned* fragments) {
    const unsigned* own = as_base(fragments + 2 * lane_index());
    const int end = PHASE_START[phase] + PHASE_CHUNKS[phase] / 2;
#pragma unroll UNROLLED_STEPS
    for (int step = PHASE_START[phase]; step < end; ++step) add_step<2>(step, own);
    if (PHASE_CHUNKS[phase] % 2) add_step<1>(end, own);
  }

  template <int CHUNKS>
  INLINE void add_step(int step, const unsigned* own) {
    unsigned filter[OCTETS][CHUNKS];
#pragma unroll
    for (int n = 0; n < OCTETS; ++n) {
      load_global<4 * CHUNKS>(filter[n], own + (step * OCTETS + n) * 64, true);
    }
    const int offset = lane_index() < 16 ? CHUNK_OFFSET[2 * step] : CHUNK_OFFSET[2 * step + 1];
#pragma unroll
    for (int m = 0; m < STRIP; ++m) {
      unsigned points[4];
      load_rows(points, rows[m] + offset);
#pragma unroll
      for (int n = 0; n < OCTETS; ++n) {
        if constexpr (CHUNKS == 2) multiply(sums[m][n], points, filter[n]);
        else multiply_half(sums[m][n], points, filter[n][0]);
      }
    }
  }

  // Calls visit(point, slot, octet, two sums) for each of this lane's pairs of channels.
  template <class Visit>
  INLINE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2 * STRIP; ++half) {
      const int point = first_point + 8 * half + lane_index() / 4;
      if (point >= POINTS) continue;
#pragma unroll
      for (int n = 0; n < OCTETS; ++n) {
        const int slot = bundle * Result::PADDED + 8 * n + lane_index() % 4 * 2;
        visit(point, slot, n, sums[half / 2][n] + half % 2 * 2);
      }
    }
  }

  INLINE void store(int phase, char* result, const Epilogue& epilogue) const {
    Terms terms[2 * OCTETS];
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) terms[i] = epilogue.rest(channel(i), has_channel(i));
    for_each_pair([&](int point, int slot, int octet, const Sum* pair) {
      const int offset = offset_of_point<Result>(point) + PHASE_OFFSET[phase] + slot * ELEMENT_BYTES;
      finish_pair(result + offset, pair, terms[2 * octet], terms[2 * octet + 1]);
    });
  }
};

// A whole tile, where one box holds all the channels of its sums. The warps take strips in turn.
template <class Arguments>
INLINE void compute_box(char* result, const char* source, const Arguments& args, int slab) {
#pragma unroll 1
  for (int task = warp_index(); task < BUNDLES * STRIPS; task += WARPS) {
    Strip strip(task, source, args.epilogue, slab, args.result.size.channel);
#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase) {
      strip.start();
      strip.add(phase, args.fragments + (slab * BUNDLES + strip.bundle) * BUNDLE_WORDS);
      strip.store(phase, result, args.epilogue);
    }
  }
}
