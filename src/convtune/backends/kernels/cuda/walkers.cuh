// Merges the partial results of threads that share a column, pairwise and in a fixed order.

INLINE void merge_into(float& total, const float& other) { total += other; }

// For all threads. Leaves the total of so many walkers with the first. Each thread has its own `place`
// below THREADS, `step` behind the previous walker's. It takes CHANNELS x THREADS values of shared memory.
template <int CHANNELS, class Value>
INLINE void merge_walkers(Value* values, int place, int walker, int walkers, int step) {
  Value* own = reinterpret_cast<Value*>(shared_memory()) + place;
#pragma unroll 1
  for (int left = walkers; left > 1;) {
    const int half = (left + 1) / 2;
    if (walker >= half && walker < left) {
#pragma unroll
      for (int i = 0; i < CHANNELS; ++i) own[i * THREADS] = values[i];
    }
    __syncthreads();
    if (walker + half < left) {
#pragma unroll
      for (int i = 0; i < CHANNELS; ++i) merge_into(values[i], own[i * THREADS + half * step]);
    }
    left = half;
  }
}
