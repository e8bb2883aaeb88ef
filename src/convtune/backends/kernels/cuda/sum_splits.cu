// Adds up the parts of a split sum, always in the same order, and rounds once.
//
// Layout: a block owns 32 neighbouring gradients, and its warps share the splits between them.
// Bound: latency; the parts are still in the L2 cache.

#include "gradients.cuh"

struct Arguments {
  Gradients gradients;
  int splits;
};

KERNEL(1024, 1) run(const Arguments args) {
  const Gradients& gradients = args.gradients;
  const int warps = blockDim.x / 32, warp = threadIdx.x / 32;
  const int index = blockIdx.x * 32 + threadIdx.x % 32;
  const bool exists = index < gradients.count;

  constexpr int AT_ONCE = 8;
  float sum = 0;
  for (int first = warp; first < args.splits; first += AT_ONCE * warps) {
    unsigned words[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const long long split = first + i * warps;
      load_global<4>(words + i, gradients.parts + split * gradients.count + index,
                     exists && split < args.splits);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) sum += __uint_as_float(words[i]);
  }

  float* sums = reinterpret_cast<float*>(shared_memory());
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp != 0 || !exists) return;
  for (int other = 1; other < warps; ++other) sum += sums[other * 32 + threadIdx.x];
  gradients.finish(index, sum);
}
