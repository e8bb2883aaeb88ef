// The gradient of max pooling, channels-last, as a gather.
//
//     whole[n, c, i] = sum of pooled[n, c, p] over the windows p whose winner is pixel i
//
// Sums are float32, in the order of the windows. A thread writes all pixels of a cell, one after
// another. Each step names a pixel of the cell (PIXELS), one of the windows near the cell (WINDOWS,
// an index into NEAR), and the tap by which that window sees the pixel (PLACES), or -1 if none does.
// Bound: memory bandwidth. A thread loads each window once.

#include "pool_cells.cuh"

KERNEL(THREADS, MIN_BLOCKS) ENTRY(const Arguments args) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.cells) return;
  const Place cell = cell_at(index, args), corner = corner_of(cell);

  Vector<COUNT> gradients[NEAR_COUNT];
  unsigned places[NEAR_COUNT][PLACE_WORDS];
  float sums[COUNT] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int near = WINDOWS[step];
    if (IS_NEW[step]) {
      const Place window = moved(cell, NEAR[3 * near], NEAR[3 * near + 1], NEAR[3 * near + 2]);
      const bool exists = is_inside(args.pooled, window);
      gradients[near] = Vector<COUNT>::load(address_of(args.pooled, window), exists);
      load_global<COUNT>(places[near], places_at(args, window), exists);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (int(places[near][i / 4] >> 8 * (i % 4) & 255) == PLACES[step]) sums[i] += gradients[near][i];
    }
    if (IS_LAST[step]) {
      const Place pixel = moved(corner, PIXELS[3 * step], PIXELS[3 * step + 1], PIXELS[3 * step + 2]);
      const auto total = Vector<COUNT>::of(sums);
      if (is_inside(args.whole, pixel)) total.store(address_of(args.whole, pixel));
#pragma unroll
      for (int i = 0; i < COUNT; ++i) sums[i] = 0;
    }
  }
}
