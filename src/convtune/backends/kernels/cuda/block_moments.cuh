// The statistics of a block that takes many tiles. Each thread keeps to a few channels, and at the
// end the block writes one part for each of its channels, which statistics.cu merges.

#include "moments.cuh"

// Sums of the distances from a pivot near the mean: 4 instructions an element, and nothing cancels.
template <int CHANNELS>
struct ShiftedSums {
  float count, pivot[CHANNELS], sums[CHANNELS], squares[CHANNELS];

  // Only while it is empty.
  INLINE void start_at(const Vector<CHANNELS>& vector) {
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) pivot[i] = vector[i];
  }

  // A choice for each element costs less than a branch around a short vector.
  INLINE void add(const Vector<CHANNELS>& vector, bool exists = true) {
    if (exists) count += 1;
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      const float distance = exists ? vector[i] - pivot[i] : 0.0f;
      sums[i] += distance;
      squares[i] += distance * distance;
    }
  }

  // Moves the pivot to the mean. What rounding leaves of the move stays in the sums.
  INLINE void centre() {
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      const float mean = pivot[i] + to_mean(i), moved = mean - pivot[i], left = sums[i] - count * moved;
      squares[i] -= moved * (sums[i] + left);
      pivot[i] = mean, sums[i] = left;
    }
  }

  INLINE float to_mean(int i) const { return sums[i] * __fdividef(1.0f, fmaxf(count, 1.0f)); }

  INLINE Moments operator[](int i) const {
    return {count, pivot[i] + to_mean(i), at_least(squares[i] - sums[i] * to_mean(i), 0.0f)};
  }
};

// `workers` blocks share the channels of a set, which is a sample or the whole batch.
struct BlockParts {
  Part* data;
  Divisor workers;
  int channels;

  // For all threads: WALKERS in each of COLUMNS columns, and any beyond them, which have no sums.
  // Element i is of channel(i), if that exists. It overwrites the start of shared memory.
  template <int COLUMNS, int WALKERS, int CHANNELS, class Channel>
  INLINE void write(const ShiftedSums<CHANNELS>& own, int walker, int column, int set, int worker,
                    Channel channel) const {
    Moments moments[CHANNELS];
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) moments[i] = own[i];
    __syncthreads();
    merge_walkers<CHANNELS>(moments, walker * COLUMNS + column, walker, WALKERS, COLUMNS);
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      if (walker > 0 || channel(i) >= channels) continue;
      data[(set * channels + channel(i)) * workers.value + worker].store(moments[i]);
    }
  }
};
