// Max pooling, channels-last.
//
//     pooled[n, c, p] = max over taps t of whole[n, c, p * STRIDE + SHIFTS[t]], and places[n, c, p] = t
//
// As in PyTorch, the last NaN wins, or else the first of the greatest. Padding never does.
// Bound: memory bandwidth. Neighbouring windows share their loads through the caches.

#include "pool_cells.cuh"

constexpr int WORDS = (Vector<COUNT>::BYTES + 3) / 4;

// All bits of each element of `next` that takes over from its element of `best`.
INLINE unsigned winners(unsigned next, unsigned best, bool exists) {
#if __CUDA_ARCH__ >= 800  // Two elements at once, where the GPU can.
  if constexpr (!IS_FLOAT32 && (!IS_BFLOAT16 || __CUDA_ARCH__ >= 900)) {
    unsigned greater, nan;
#define COMPARE(type)                                                                         \
  asm("{ .reg .pred p; setp.ne.s32 p, %4, 0;"                                                 \
      "set.gt.and.u32." type " %0, %2, %3, p; set.nan.and.u32." type " %1, %2, %2, p; }"      \
      : "=&r"(greater), "=r"(nan)                                                             \
      : "r"(next), "r"(best), "r"(int(exists)))
    if constexpr (IS_BFLOAT16) COMPARE("bf16x2");
    else COMPARE("f16x2");
    return greater | nan;
  }
#endif
  const auto wins = [&](float x, float y) { return ((x > y) & exists) | (x != x); };  // Padding loads as 0.
  if constexpr (IS_FLOAT32) return wins(__uint_as_float(next), __uint_as_float(best)) ? ~0u : 0;
  else return (wins(widen(next, 0), widen(best, 0)) ? 0xffffu : 0) | (wins(widen(next, 1), widen(best, 1)) ? 0xffff0000u : 0);
}

INLINE unsigned blend(unsigned mask, unsigned yes, unsigned no) { return (yes & mask) | (no & ~mask); }

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.cells) return;
  const Place cell = cell_at(index, args), corner = corner_of(cell);
  const auto pixel = [&](int tap) { return moved(corner, SHIFTS[3 * tap], SHIFTS[3 * tap + 1], SHIFTS[3 * tap + 2]); };

  // A place is in the lowest byte of its element. If all are -inf, it stays the first in the image.
  constexpr unsigned IN_EACH = IS_FLOAT32 ? 1 : 0x10001;
  unsigned first = 0, places[4] = {};
#pragma unroll
  for (int tap = TAPS - 1; tap >= 0; --tap) first = is_inside(args.whole, pixel(tap)) ? tap * IN_EACH : first;
  Vector<COUNT> best;
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    best.words[i] = IS_FLOAT32 ? 0xff800000u : IS_BFLOAT16 ? 0xff80ff80u : 0xfc00fc00u;
    places[i] = first;
  }

#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const bool exists = is_inside(args.whole, pixel(tap));
    const auto next = Vector<COUNT>::load(address_of(args.whole, pixel(tap)), exists);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const unsigned mask = winners(next.words[i], best.words[i], exists);
      best.words[i] = blend(mask, next.words[i], best.words[i]);
      places[i] = blend(mask, tap * IN_EACH, places[i]);
    }
  }

  unsigned bytes[2] = {__byte_perm(places[0], places[1], 0x6420), __byte_perm(places[2], places[3], 0x6420)};
  if constexpr (IS_FLOAT32) bytes[0] = __byte_perm(bytes[0], bytes[1], 0x6420);
  best.store(address_of(args.pooled, cell));
  store_words<COUNT>(args.places + index * COUNT, bytes);
}
