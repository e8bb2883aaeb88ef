// Partial statistics in float32: a count, a mean, and the sum of squares about that mean. No sum of
// raw squares is ever formed, so nothing cancels when the mean is far above the deviation.

#include "walkers.cuh"

struct Moments {
  float count, mean, squares;

  INLINE void merge(const Moments& other) {
    const float share = other.count > 0 ? __fdividef(other.count, count + other.count) : 0.0f;
    const float distance = other.mean - mean;
    squares += other.squares + (distance * share) * (distance * count);
    // The quotient is approximate, which must not show in the first mean.
    mean = count > 0 ? mean + distance * share : other.mean;
    count += other.count;
  }
};

INLINE void merge_into(Moments& total, const Moments& other) { total.merge(other); }

// Moments in global memory, padded so that they move in one access.
struct alignas(16) Part {
  unsigned words[4];

  INLINE Moments load(bool wanted) const {
    unsigned got[4];
    load_global<16>(got, this, wanted);
    return {__uint_as_float(got[0]), __uint_as_float(got[1]), __uint_as_float(got[2])};
  }

  INLINE void store(const Moments& moments) {
    const unsigned given[4] = {__float_as_uint(moments.count), __float_as_uint(moments.mean),
                               __float_as_uint(moments.squares), 0};
    store_words<16>(this, given);
  }
};

// One thread's moments of so many channels. Element i of a vector belongs to channel i % CHANNELS.
template <int CHANNELS>
struct RunningMoments {
  float count, mean[CHANNELS], squares[CHANNELS];

  // Sums distances from the mean so far or, at first, from one of the elements: 4 instructions each.
  template <int COUNT, int VECTORS>
  INLINE void add(const Vector<COUNT> (&vectors)[VECTORS], const bool (&exists)[VECTORS]) {
    if (count == 0) {
      Vector<COUNT> any = {};
#pragma unroll
      for (int j = 0; j < VECTORS; ++j) {
        if (exists[j]) any = vectors[j];
      }
#pragma unroll
      for (int i = 0; i < CHANNELS; ++i) mean[i] = any[i];
    }
    float sums[CHANNELS] = {}, added[CHANNELS] = {};
#pragma unroll
    for (int j = 0; j < VECTORS; ++j) {
      if (!exists[j]) continue;
      count += COUNT / CHANNELS;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const float distance = vectors[j][i] - mean[i % CHANNELS];
        sums[i % CHANNELS] += distance;
        added[i % CHANNELS] += distance * distance;
      }
    }
    const float share = __fdividef(1.0f, fmaxf(count, 1.0f));
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      const float step = sums[i] * share;
      mean[i] += step;
      squares[i] += added[i] - sums[i] * step;
    }
  }

  INLINE Moments operator[](int i) const { return {count, mean[i], squares[i]}; }
};
