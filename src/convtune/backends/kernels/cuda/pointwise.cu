// A FORMULA of pointwise operations on broadcast tensors, with sums along one axis. All values are
// float32 until they are stored.
//
// Layout: axis 0 is innermost in the results, and counted in vectors of COUNT elements. Along it, an
// operand is CONTIGUOUS, REPEATED or STRIDED. A thread takes ITEMS vectors, a grid's length apart on
// ITEM_AXIS, and loads only once what is the same for all. With sums, ITEM_AXIS is 0 and LANES
// neighbouring threads hold the whole axis.
//
// Bound: memory bandwidth. Aim for the time of a plain copy.

enum Access { CONTIGUOUS, REPEATED, STRIDED };

struct Operand {
  char* data;
  int steps[AXES];  // In elements, from one place of an axis to the next.
  int element_step;
};

struct Arguments {
  Operand operands[OPERANDS];
  Divisor grid[AXES];
  int items, threads, blocks;  // `items` is the size of ITEM_AXIS.
};

constexpr int VALUES = ITEMS * COUNT;

#include "values.cuh"

struct Thread {
  const Arguments& args;
  int place[AXES];
  bool exists[ITEMS];

  INLINE Thread(const Arguments& args, int index) : args(args) {
    const bool is_needed = index < args.threads;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) place[axis] = split_off(index, args.grid[axis]);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      exists[item] = is_needed && place[ITEM_AXIS] + item * args.grid[ITEM_AXIS].value < args.items;
    }
  }

  template <int INDEX>
  INLINE char* address(int item, int element) const {
    const Operand& operand = args.operands[INDEX];
    unsigned offset = item * args.grid[ITEM_AXIS].value * unsigned(operand.steps[ITEM_AXIS]);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset += place[axis] * unsigned(operand.steps[axis]);
    if constexpr (ACCESS[INDEX] == STRIDED) offset += element * unsigned(operand.element_step), element = 0;
    return operand.data + (static_cast<long long>(int(offset)) + element) * BYTES[INDEX];
  }

  // How many elements one access takes.
  template <int INDEX>
  static constexpr int WIDTH = ACCESS[INDEX] != CONTIGUOUS ? 1 : COUNT * BYTES[INDEX] > 16 ? 4 : COUNT;

  template <int INDEX>
  INLINE Values load() const {
    constexpr int STEP = WIDTH<INDEX>, SIZE = BYTES[INDEX];
    constexpr bool IS_REPEATED = ACCESS[INDEX] == REPEATED, IS_SAME = IS_SHARED[INDEX];
    Values loaded;
#pragma unroll
    for (int i = 0; i < VALUES; i += STEP) {
      const int item = i / COUNT, element = i % COUNT;
      unsigned words[4];
      if (!(IS_SAME && item) && !(IS_REPEATED && element)) {
        load_global<STEP * SIZE>(words, address<INDEX>(item, element), exists[item]);
      }
#pragma unroll
      for (int j = 0; j < STEP; ++j) {
        if (IS_SAME && item) loaded.at[i + j] = loaded.at[element + j];
        else if (IS_REPEATED && element) loaded.at[i] = loaded.at[i - element];
        else loaded.at[i + j] = SIZE == 4 ? __uint_as_float(words[j]) : widen(words[j / 2], j % 2);
      }
    }
    return loaded;
  }

  // A REPEATED result has one element for the whole axis.
  template <int INDEX>
  INLINE void store(const Values& values) const {
    constexpr int STEP = WIDTH<INDEX>, SIZE = BYTES[INDEX];
    constexpr bool IS_REPEATED = ACCESS[INDEX] == REPEATED;
#pragma unroll
    for (int i = 0; i < (IS_REPEATED ? 1 : VALUES); i += STEP) {
      const bool is_own = exists[i / COUNT] && !(IS_REPEATED && place[0]);
      if (is_own) store_values<STEP, SIZE>(address<INDEX>(i / COUNT, i % COUNT), values.at + i);
    }
  }

  // In a fixed order, and the same in every lane. More lanes than a warp has are the whole block.
  template <class Combine>
  INLINE float reduce(const Values& x, float neutral, Combine combine) const {
    float total = neutral;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      float part = x.at[item * COUNT];
#pragma unroll
      for (int i = 1; i < COUNT; ++i) part = combine(part, x.at[item * COUNT + i]);
      total = combine(total, exists[item] ? part : neutral);
    }
#pragma unroll
    for (int distance = 1; distance < min(LANES, 32); distance *= 2) {
      total = combine(total, from_other_lane(total, distance));
    }
    if constexpr (LANES > 32) {
      float* warps = reinterpret_cast<float*>(shared_memory());
      warps[threadIdx.x / 32] = total;
      __syncthreads();
      total = neutral;
#pragma unroll
      for (int warp = 0; warp < LANES / 32; ++warp) total = combine(total, warps[warp]);
      __syncthreads();
    }
    return total;
  }

  INLINE Values sum(const Values& x) const {
    return reduce(x, 0, [](float a, float b) { return a + b; });
  }

  INLINE Values softmax(const Values& x) const {
    const float lowest = __uint_as_float(0xff800000u);
    const Values powers = exponential(x - reduce(x, lowest, [](float a, float b) { return at_least(a, b); }));
    return powers * (1.0f / sum(powers).at[0]);
  }

  INLINE Values mean(const Values& x, float correction = 0) const {
    return sum(x).at[0] / at_least(args.items * COUNT - correction, 0.0f);
  }

  INLINE Values variance(const Values& x, float correction) const {
    const Values distance = x - mean(x);
    return mean(distance * distance, correction);
  }

  INLINE void run() const { FORMULA }
};

// Backwards: what the last kernel wrote last is still in the L2 cache, and the next starts in front.
KERNEL(THREADS, 1) ENTRY(const Arguments args) {
  Thread(args, (args.blocks - 1 - blockIdx.x) * THREADS + threadIdx.x).run();
}
